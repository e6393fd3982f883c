# Groups 1,797 handwritten digits of 8 x 8 pixels into ten clusters.
#
#   python workflows/prepare_data.py digits
#   distgpu run workflows/quickstart.yaml
output: runs/quickstart
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: clusters
    run: kmeans
    data: data/digits.zarr
    n_clusters: 10
    n_init: 4
