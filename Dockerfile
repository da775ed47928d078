FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked && strip -o /spanmq target/release/spanmq

# glibc, libgcc and little else: no shell and no package manager.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /spanmq /usr/local/bin/spanmq
USER 65532:65532
ENTRYPOINT ["spanmq"]
