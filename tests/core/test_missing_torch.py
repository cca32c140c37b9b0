import subprocess
import sys

CODE = """
import sys

sys.modules["torch"] = None
import hwnoise.pytorch.in_situ.result
from hwnoise.core.errors import HwnoiseError

try:
    from hwnoise.pytorch import convert_to_analog
except ImportError as error:
    print(isinstance(error, HwnoiseError), error)
"""


def test_missing_torch_names_the_extra_and_results_still_load():
    process = subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True, check=True)
    assert process.stdout == "True hwnoise.pytorch needs PyTorch; run pip install torch.\n"
