"""Import tests that simulate a GPU host, where Python 3.12 imports eagerly and some libraries are missing."""

import sys

import pytest

from tests.support.processes import check_output

GPU_HOST_SETUP_SCRIPT = """
import sys
sys.set_lazy_imports_filter(lambda *arguments: False)
sys.modules.update(dict.fromkeys(["obstore", "opentimelineio", "openvino", "pillow_heif"]))
"""


@pytest.mark.parametrize(
    "module_names",
    [
        "memorability.__main__, benchmarks.extraction, tests.worker.test_device",
        "memorability_worker.pipeline",
    ],
)
def test_cli_benchmark_and_cuda_tests_are_importable(module_names, request):
    script = f"{GPU_HOST_SETUP_SCRIPT}import {module_names}; print('torch' in sys.modules)"
    assert check_output(sys.executable, "-c", script, cwd=request.config.rootpath) == "True\n"


def test_decoder_process_does_not_import_torch():
    module_name = "memorability_worker.media.processes.main"
    script = f"{GPU_HOST_SETUP_SCRIPT}import {module_name}; print('torch' in sys.modules)"
    assert check_output(sys.executable, "-c", script) == "False\n"


def test_cli_does_not_import_model_libraries():
    print_statement = "print({'timm', 'torchvision', 'transformers'} & set(sys.modules))"
    script = f"{GPU_HOST_SETUP_SCRIPT}import memorability.__main__; {print_statement}"
    assert check_output(sys.executable, "-c", script) == "set()\n"
