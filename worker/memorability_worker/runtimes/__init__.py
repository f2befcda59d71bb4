"""Network inference, with OpenVINO on a CPU and torch on a GPU."""
