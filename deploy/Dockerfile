# From the repository's root: docker build -f deploy/Dockerfile -t migfit:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package migfit

# The driver's library, which NVIDIA's container runtime adds at start, needs glibc.
FROM debian:bookworm-slim
COPY --from=build /src/target/release/migfit /usr/local/bin/migfit
USER 65532:65532
ENTRYPOINT ["migfit"]
