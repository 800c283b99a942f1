import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # before huggingface_hub is imported
sys.modules["kernels"] = None  # with that package, bitsandbytes would download kernels
