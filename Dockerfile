# The daemon and its benchmark. The image holds no CUDA library: the daemon loads the driver that
# the NVIDIA container runtime mounts. docs/configuration.md shows how to run it.
FROM debian:12-slim AS build
WORKDIR /src
COPY . .
RUN ./dev build && strip --strip-debug build/bin/kvloft build/bin/kvloft-bench

FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends libabsl20220623 libcivetweb1 \
       libgrpc++1.51 libprometheus-cpp-core1.0 libprotobuf32 libspdlog1.10 libssl3 liburing2 \
       libxxhash0 libyaml-cpp0.7 libcurl4 libpugixml1v5 ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin kvloft \
    && install -d -o kvloft -g kvloft /run/kvloft /var/cache/kvloft
COPY --from=build /src/build/bin/kvloft /src/build/bin/kvloft-bench /usr/local/bin/
COPY LICENSE /usr/share/doc/kvloft/LICENSE

USER 10001:10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 9464
HEALTHCHECK CMD ["kvloft", "status", "--json"]
ENTRYPOINT ["kvloft"]
CMD ["serve", "--metrics", "0.0.0.0:9464"]
