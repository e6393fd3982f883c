# Not a manifest: Dask's configuration, which goes into the secret beside the certificates.
# Each pod mounts that secret at /etc/dask, where Dask looks by itself.
distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: /etc/dask/ca.pem
      scheduler: &member
        cert: /etc/dask/cert.pem
        key: /etc/dask/key.pem
      worker: *member
      client: *member
distgpu:
  backend: gpu  # so that a worker with no GPU is an error
