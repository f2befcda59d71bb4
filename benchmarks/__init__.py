"""Performance and model-quality benchmarks. Run one with `./run benchmark NAME`."""

from memorability_core.cpu_count import limit_library_threads

limit_library_threads()  # Use the same thread limits as the CLI.
