ARG BASE_IMAGE=debian:trixie-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BASE_IMAGE} AS build
# Debian replaces a release's package versions with each security update, so the release is the pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
# Debian trixie has only Python 3.13, so the interpreter comes from conda-forge. The libraries come from pip.
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
RUN micromamba create --yes --quiet --prefix /opt/bidsmvpa --override-channels --channel conda-forge \
    "python=3.14.*=*_cp314" pip
ENV PATH=/opt/bidsmvpa/bin:$PATH
WORKDIR /source
COPY container/requirements.txt container/
RUN pip install --no-cache-dir --no-deps --requirement container/requirements.txt
# These libraries' own test suites add about 100 MiB.
WORKDIR /opt/bidsmvpa/lib/python3.14/site-packages
RUN find pandas scipy sklearn -type d -name tests -prune -exec rm -r {} +
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY boilerplate boilerplate
COPY bidsmvpa bidsmvpa
COPY container container
RUN pip install --no-cache-dir --no-deps . \
    && pip check \
    && install container/entrypoint.sh /opt/bidsmvpa/bin/entrypoint \
    && sh container/warm.sh

FROM ${BASE_IMAGE}
ARG VERSION=0.4.0
ARG REVISION=unknown
LABEL org.opencontainers.image.title="bidsmvpa" \
      org.opencontainers.image.description="A BIDS App that decodes fMRI data and tells you whether the result can be believed" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}"
COPY --from=build /opt/bidsmvpa /opt/bidsmvpa
ENV PATH=/opt/bidsmvpa/bin:$PATH PYTHONNOUSERSITE=1 PYTHONPATH="" LANG=C.UTF-8
USER 1000:1000
ENTRYPOINT ["/opt/bidsmvpa/bin/entrypoint"]
