# Drops the images that nearly repeat an earlier one, clusters those that are kept, and groups the
# clusters into topics. Each step writes a Parquet table: join `kept` to `topics` on labels = row.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/curate.yaml
output: runs/curate
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: dedup
    run: find_duplicates
    data: &images
      path: data/fashion_mnist_train/*.parquet
      column: pixels
      id_column: name
    threshold: 0.99 # pixels are never negative, so even unlike images have high cosines
    parquet: runs/curate/duplicates.parquet
  - name: clusters
    run: kmeans
    data:
      <<: *images
      rows: $dedup.keep
    n_clusters: 200
    parquet: runs/curate/kept.parquet
  - name: topics
    run: kmeans
    data: $clusters.cluster_centers
    sample_weight: $clusters.cluster_sizes
    n_clusters: 10
    n_init: 10
    parquet: runs/curate/topics.parquet
