# One image for the web process, the workers and Ray's nodes. Build it from the repository's root:
#   docker build -f deploy/Dockerfile --build-arg CODE_VERSION=v1 -t greenroom-app:v1 .
FROM python:3.11-slim

# KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

ARG RAY_VERSION=2.61.0
WORKDIR /src
COPY pyproject.toml README.md ./
COPY runtime runtime
COPY actors actors
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[server,postgres,otel]" "ray[default]==${RAY_VERSION}"

# The file keeps a Ray head from asking cloud metadata addresses where it is.
RUN useradd --create-home --uid 1000 app && echo "max_workers: 0" > /home/app/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/app/program
COPY deploy/app.py ./

ARG CODE_VERSION=v1
ENV GREENROOM_CODE_VERSION=${CODE_VERSION} \
    GREENROOM_BIND=0.0.0.0 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    RAY_worker_niceness=0
EXPOSE 8700
CMD ["greenroom", "serve", "app.py:runner"]
