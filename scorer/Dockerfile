# Build from the repository's root: docker build -f scorer/Dockerfile .
FROM python:3.12-slim
RUN --mount=type=bind,target=/src pip install --no-cache-dir --constraint /src/constraints.txt "/src[scorer]"
RUN useradd --uid 1000 --create-home app && install -d -o app -m 700 /data /cache
USER app
ENV MEMORABILITY_DATA_DIR=/data MEMORABILITY_CACHE_DIR=/cache HF_HOME=/cache/huggingface
ENV MEMORABILITY_ALIVE_FILE=/tmp/alive
CMD ["memorability", "scorer"]
