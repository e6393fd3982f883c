# Links each of Fashion-MNIST's 10,000 test images to its nearest others, cuts that graph into ten
# clusters, and lays it out in two dimensions. Open runs/spectral/report.html to see the picture.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/spectral.yaml
output: runs/spectral
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: graph
    run: knn_graph
    data: data/fashion_mnist_test.zarr
    k: 14
  - name: clusters
    run: spectral_clustering
    data: $graph
    n_clusters: 10
    n_neighbors: 15 # a row counts itself, as in scikit-learn
  - name: map
    run: spectral_embedding
    data: $graph
    parquet: runs/spectral/map.parquet
