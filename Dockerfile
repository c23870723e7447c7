# vramscope with torch and transformers, for x86-64 or Arm. The README has the commands.
FROM rust:1-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-bookworm
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[torch]"
WORKDIR /work
ENTRYPOINT ["vramscope"]
