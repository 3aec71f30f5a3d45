# docker build --target operator -t REGISTRY/mptj-operator:TAG .
# docker build --target trainer -t REGISTRY/mptj-trainer:TAG .
# docs/install.md has the builds for EFA and for CUDA 12, and the driver that each needs.

# Any Debian-like image whose `python3`, its own or apt's, is 3.11 or later and has `venv`.
ARG BASE_IMAGE=python:3.12-slim


FROM ${BASE_IMAGE} AS base
RUN if ! command -v python3; then \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
      && rm -rf /var/lib/apt/lists/*; \
    fi


# Only these lists leave this stage, so other edits to pyproject.toml rebuild no dependency.
FROM base AS requirements
COPY pyproject.toml constraints.txt /source/
RUN mkdir /requirements && cd /requirements && cp /source/constraints.txt . && python3 -c "\
import tomllib; \
config = tomllib.load(open('/source/pyproject.toml', 'rb')); \
lists = {'build': config['build-system']['requires'], \
         'base': config['project']['dependencies'], \
         'trainer': config['project']['optional-dependencies']['trainer'] \
                  + config['project']['optional-dependencies']['trackers']}; \
[open(name + '.txt', 'w').write('\n'.join(lines)) for name, lines in lists.items()]"


# The root filesystem is read-only in a pod, so whatever is not byte-compiled here is compiled
# again at every start. compileall's status is ignored: packages ship files for other Pythons.
FROM base AS runtime
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
COPY --from=requirements /requirements /requirements
RUN echo 'mptj:x:65532:65532:mptj:/tmp:/usr/sbin/nologin' >> /etc/passwd \
 && echo 'mptj:x:65532:' >> /etc/group \
 && python3 -m venv /opt/venv \
 && pip install --no-cache-dir --no-compile -c /requirements/constraints.txt -r /requirements/base.txt \
 && stdlib=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))') \
 && { python -m compileall -qq -j0 -x /tests/ /opt/venv/lib "$stdlib" || true; }


FROM runtime AS package
RUN pip install --no-cache-dir -c /requirements/constraints.txt -r /requirements/build.txt
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /wheel /source \
 && pip install --no-cache-dir --no-compile --no-deps --root /package /wheel/*.whl \
 && python3 -m compileall -q --invalidation-mode unchecked-hash -s /package -p / /package


FROM runtime AS operator
USER 65532:65532
ENTRYPOINT ["python", "-m", "mptj_operator"]
COPY --from=package /package/opt/venv /opt/venv


FROM runtime AS trainer
# torch.compile and Triton build C and C++ at run time. Empty leaves the compiler out.
ARG COMPILER_PACKAGES="g++"
# They include Python.h. These are added only to a base image that lacks it.
ARG HEADER_PACKAGES="libpython3-dev"
# NCCL loads these for InfiniBand and RoCE, and without them uses TCP. Empty leaves them out.
ARG VERBS_PACKAGES="libibverbs1 ibverbs-providers"
RUN packages="$COMPILER_PACKAGES $VERBS_PACKAGES" \
 && include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
 && if [ -n "$COMPILER_PACKAGES" ] && [ ! -e "$include/Python.h" ]; then \
      packages="$packages $HEADER_PACKAGES"; \
    fi \
 && if [ -n "$COMPILER_PACKAGES$VERBS_PACKAGES" ]; then \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages \
      && rm -rf /var/lib/apt/lists/*; \
    fi
# An index with another build of torch, such as one for CUDA 12. Only torch itself comes from it:
# it need not have the versions of torch's dependencies that are pinned here.
ARG TORCH_INDEX_URL=""
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
      pip install --no-cache-dir --no-compile --no-deps -c /requirements/constraints.txt \
        --index-url "$TORCH_INDEX_URL" torch; \
    fi
RUN pip install --no-cache-dir --no-compile -c /requirements/constraints.txt -r /requirements/trainer.txt \
 && { python -m compileall -qq -j0 -x /tests/ /opt/venv/lib || true; }
# GKE mounts the NVIDIA driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
USER 65532:65532
ENTRYPOINT ["python", "-m", "mptj_trainer.agent"]
COPY --from=package /package/opt/venv /opt/venv
# For users' own images to install: docs/scripts.md has the line.
COPY --from=package /wheel /opt/mptj


# AWS's installer adds libfabric, its own verbs libraries and the NCCL plugin. AWS tests that plugin
# on Ubuntu, so build this with BASE_IMAGE=ubuntu:24.04. The kernel module is the node's.
FROM trainer AS trainer-efa
ARG EFA_INSTALLER_URL=https://efa-installer.amazonaws.com/aws-efa-installer-1.50.0.tar.gz
ARG EFA_INSTALLER_SHA256=fa6dff8593d866866c13cb4640d9059835cd4efa427971f100ab40c97bef2841
USER root
RUN mkdir /tmp/efa && cd /tmp/efa \
 && python -c 'import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])' \
      "$EFA_INSTALLER_URL" installer.tar.gz \
 && echo "$EFA_INSTALLER_SHA256  installer.tar.gz" | sha256sum --check \
 && tar --extract --no-same-owner --strip-components=1 --file installer.tar.gz \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive \
      ./efa_installer.sh -y --skip-kmod --skip-limit-conf --skip-mpi --no-verify \
 && ldconfig \
 && cd / && rm -rf /tmp/efa /var/lib/apt/lists/*
# NCCL looks for the plugin by this name, and passes over one that won't load without a warning.
RUN python -c 'import ctypes; ctypes.CDLL("libnccl-net.so")'
USER 65532:65532


# What a build with no --target gives.
FROM trainer
