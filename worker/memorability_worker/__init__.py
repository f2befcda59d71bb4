"""Feature extraction from videos and captions."""

import sys

# Importing OpenVINO sends telemetry to Intel unless the import of `openvino_telemetry` fails.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
