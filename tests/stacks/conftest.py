import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # before huggingface_hub is imported
os.environ["USE_HUB_KERNELS"] = "NO"  # transformers would download kernels
sys.modules["kernels"] = None  # with that package, bitsandbytes would download kernels
