# Build from the repository's root: docker build -f docker/Dockerfile --target judge .
#
#   judge, rollout-vllm               without torch. On vLLM's image as BASE they can start vLLM
#   judge-embedded, rollout, trainer  with torch, in a layer that they share
#   gpu                               with torch and vLLM, for any service or a whole run

# Any image with Python 3.11 or later. judgeloop gets an environment of its own in it.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS python
USER root
RUN python3 -m venv /opt/judgeloop \
    && /opt/judgeloop/bin/pip install --no-cache-dir uv==0.13.8 \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home judgeloop \
    && install -d -o judgeloop -g judgeloop /cache /runs /token
ENV PATH=/opt/judgeloop/wrapper:/opt/judgeloop/bin:$PATH \
    UV_PYTHON=/opt/judgeloop/bin/python UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /

# Only the lists leave this stage, so an edit that changes no requirement installs nothing again.
FROM python AS lists
COPY pyproject.toml constraints.txt /source/
RUN cd /source && python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['azure'], sep='\n', file=open('small.txt', 'w')); \
lines = [line for name in ('data', 'train', 'quantize', 'tracking') for line in extras[name]]; \
print(*(line for line in lines if not line.startswith('judgeloop')), sep='\n', file=open('train.txt', 'w'))"

FROM python AS wheel
COPY . /source
RUN uv build --wheel --build-constraints /source/constraints.txt --out-dir /out/opt/judgeloop /source \
    && install -D -t /out/opt/judgeloop/wrapper /source/docker/judgeloop /source/docker/healthcheck \
    && install -D -m 644 -t /out/demo /source/cli/judgeloop/demo/*.*

FROM python AS small-libraries
COPY --from=lists /source/small.txt /source/constraints.txt /opt/judgeloop/
RUN uv pip install -r /opt/judgeloop/small.txt -c /opt/judgeloop/constraints.txt
ENV HOME=/cache XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
ENTRYPOINT ["judgeloop"]
# The first start downloads a model.
HEALTHCHECK --interval=5s --timeout=30s --retries=6 --start-period=1h CMD ["healthcheck"]

FROM small-libraries AS small
# What the user's graders or mirror import, such as "rapidfuzz s3fs".
ARG PACKAGES=""
COPY --from=wheel /out /
RUN uv pip install /opt/judgeloop/*.whl $PACKAGES
USER 10001

FROM small AS judge
ENV HEALTH_PORT=6010
CMD ["serve", "judge", "judge.host=0.0.0.0"]

FROM small AS rollout-vllm
ENV HEALTH_PORT=6020

FROM small-libraries AS train-libraries
# torch's default build brings several GB of CUDA. A GPU needs one such as cu130.
ARG TORCH_BACKEND=cpu
# GKE mounts the node's driver there, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:${LD_LIBRARY_PATH:-/usr/local/nvidia/lib}
COPY --from=lists /source/train.txt /opt/judgeloop/
RUN uv pip install --torch-backend "$TORCH_BACKEND" -r /opt/judgeloop/train.txt -c /opt/judgeloop/constraints.txt

FROM train-libraries AS train
ARG PACKAGES=""
COPY --from=wheel /out /
RUN uv pip install /opt/judgeloop/*.whl $PACKAGES
USER 10001

FROM train AS judge-embedded
ENV HEALTH_PORT=6010
CMD ["serve", "judge", "judge.host=0.0.0.0"]

FROM train AS rollout
ENV HEALTH_PORT=6020

FROM train AS trainer
ENV HEALTH_PORT=6030

# Its pins differ from the other images', so it shares no layer of libraries with them.
FROM python AS gpu
# Triton builds its link to the driver with a C compiler. Nothing needs CUDA's compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -r /var/lib/apt/lists
COPY pyproject.toml constraints-gpu.txt /opt/judgeloop/
RUN uv pip install -r /opt/judgeloop/pyproject.toml -c /opt/judgeloop/constraints-gpu.txt \
    --extra vllm --extra linear-attention --extra quantize --extra agents --extra azure --extra tracking
ARG PACKAGES=""
COPY --from=wheel /out /
RUN uv pip install /opt/judgeloop/*.whl $PACKAGES
ENV HOME=/cache XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:${LD_LIBRARY_PATH:-/usr/local/nvidia/lib}
ENTRYPOINT ["judgeloop"]
USER 10001
