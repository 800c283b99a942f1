import io

import torch

import tensorkeep as tk
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import StreamSink
from tensorkeep.formats.zip.writer import STORAGE_NAME, ZipStream
from tensorkeep.frameworks.capture import capture
from tensorkeep.pickling.writer import write_pickle
from tests.support import assert_same


def test_records_are_taken_one_at_a_time_with_the_pickle_last():
    saved = {"small": torch.arange(3), "large": torch.rand(700_000)}
    pickled, file = write_pickle(capture(saved)), io.BytesIO()
    with Output(StreamSink(file), None) as output:
        stream = ZipStream(output)
        for key, storage in enumerate(pickled.storages):
            stream.add(STORAGE_NAME % key, storage)
        stream.describe(pickled.data)
        stream.finish()
    assert_same(torch.load(io.BytesIO(file.getvalue())), saved)
    assert tk.verify(io.BytesIO(file.getvalue())).status == "verified"
