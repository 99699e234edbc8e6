# One recipe for every image. EXTRAS chooses the role; the `triton` target goes on NVIDIA's image.
ARG BASE=python:3.14.8-slim-bookworm
FROM ${BASE} AS affectserve
ARG EXTRAS=server
COPY . /usr/src/affectserve
# uv fetches Python 3.14 where the base has another, as NVIDIA's does.
COPY --from=ghcr.io/astral-sh/uv:0.14.1 /uv /usr/local/bin/
ENV UV_PYTHON_INSTALL_DIR=/opt/python
# torch's CPU build is enough to export, and is far smaller. NVIDIA's Triton is built for its image's Python, 3.12.
RUN --mount=type=cache,target=/root/.cache/pip \
    cd /usr/src/affectserve && uv venv --seed --python 3.14 /opt/affectserve \
    && /opt/affectserve/bin/pip install --constraint requirements.lock \
        --extra-index-url https://download.pytorch.org/whl/cpu ".[${EXTRAS}]" \
    && case "${EXTRAS}" in *all*|*cpu*|*gpu*) /opt/affectserve/bin/affectserve install-triton --python 3.12;; esac \
    && install -d -o 1000 -g 1000 /models /home/affectserve
ENV PATH=/opt/affectserve/bin:$PATH AFFECTSERVE_REPOSITORY=/models HOME=/home/affectserve USER=affectserve
WORKDIR /home/affectserve
USER 1000:1000
ENTRYPOINT ["affectserve"]

FROM affectserve AS triton
USER 0
# Our onnxruntime backend replaces Triton's, whose int8 products overflow on x86 without VNNI.
RUN cd /opt/tritonserver/backends && rm -rf onnxruntime \
    && install -D -m 644 /usr/src/affectserve/server/affect_server/backend/model.py decoder/model.py \
    && install -D -m 644 /usr/src/affectserve/server/affect_server/backend/stand_in.py onnxruntime/model.py
ENV AFFECTSERVE_BINARY=/opt/tritonserver/bin/tritonserver
USER 1000:1000
