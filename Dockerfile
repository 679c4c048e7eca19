# The daemon, its benchmark, and the connector for an init container to copy out. The image holds no
# CUDA library: the daemon loads the driver that the NVIDIA container runtime mounts.
# docs/installing.md shows how to run it.
FROM debian:12-slim AS build
WORKDIR /src
COPY . .
RUN ./dev package
RUN mkdir -p /out/usr/local /out/etc/ssl/certs \
    && tar -xf build/dist/*.tar.gz -C /out/usr/local --strip-components=1 --exclude='*/lib' \
    && python3 -m zipfile --extract build/dist/kvloft-*.whl /out/usr/local/share/kvloft/python \
    && install deploy/kubernetes/sidecar.sh /out/usr/local/bin/kvloft-sidecar \
    && cp /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/

# Only the packages, for a machine that is not Debian 12.
FROM scratch AS dist
COPY --from=build /src/build/dist /

FROM debian:12-slim
COPY --from=build /out/ /
# OpenShift gives a container any user id, with the group 0.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin kvloft \
    && install -d -o kvloft -g 0 -m 775 /run/kvloft /var/cache/kvloft
# So that the socket has a place when the root file system is read-only.
VOLUME /run/kvloft

USER 10001:10001
ENV KVLOFT_ADDRESS=unix:///run/kvloft/kvloft.sock NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 9464
HEALTHCHECK CMD ["kvloft", "status", "--json"]
ENTRYPOINT ["kvloft"]
CMD ["serve", "--metrics", "0.0.0.0:9464"]
