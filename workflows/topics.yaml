# Finds the dense groups among embeddings, as topic models do: UMAP takes the rows down to five
# dimensions, and HDBSCAN clusters them there. Open runs/topics/report.html to see the groups on a
# map. Fashion-MNIST's 10,000 test images stand in for the embeddings.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/topics.yaml
output: runs/topics
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: graph # both layouts use it, and neither then saves a copy of the rows
    run: knn_graph
    data: data/fashion_mnist_test.zarr
    k: 14
    metric: cosine
  - name: reduced
    run: umap
    data: $graph
    n_components: 5
    min_dist: 0 # packs each group tightly
  - name: topics
    run: hdbscan
    data: $reduced.embedding
    min_cluster_size: 10
    parquet: runs/topics/topics.parquet
  - name: map
    run: umap
    data: $graph
