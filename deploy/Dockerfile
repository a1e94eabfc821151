# Built from the repository's root. PyPI's torch brings gigabytes of CUDA, so torch comes from conda-forge.
FROM mambaorg/micromamba:2.3.2 AS build
USER root
WORKDIR /src
COPY constraints.txt .
RUN micromamba create --yes --prefix /opt/env --override-channels --channel conda-forge python=3.11 pip \
    "pytorch-cpu=$(sed -n 's/^torch==\([0-9.]*\).*/\1/p' constraints.txt)"
COPY . .
RUN /opt/env/bin/pip install --no-cache-dir --constraint constraints.txt .
# Kernels are compiled for this processor, beside the package. On another kind, a container compiles them into /tmp.
RUN cd / && /opt/env/bin/python -c \
    "from bptt_engine import engine; from bptt_engine.tables import columns; engine.warm_up(); columns.warm_up()"

FROM debian:12.12-slim
COPY --from=build /opt/env /opt/env
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 bptt \
    && install -d -o bptt /secrets/api /secrets/read /secrets/redis /secrets/ray /secrets/grafana
USER 10001
ENV PATH=/opt/env/bin:$PATH PYTHONUNBUFFERED=1
EXPOSE 8000
CMD ["bptt", "gateway", "--host=0.0.0.0"]
