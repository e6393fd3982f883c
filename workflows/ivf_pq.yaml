# An IVF-PQ index of Fashion-MNIST's training images, as a file that Faiss serves. The summary's
# recall is that of the test images, which the second step then looks up.
#
#   python workflows/prepare_data.py fashion_mnist
#   distgpu run workflows/ivf_pq.yaml
output: runs/ivf_pq
cluster: {} # a local one, with a worker for each GPU, or else one for the CPU
steps:
  - name: index
    run: ivf_pq
    data: data/fashion_mnist_train.zarr
    n_lists: 256
    pq_dim: 56
    queries: data/fashion_mnist_test.zarr
    faiss: runs/ivf_pq/index.faiss
    n_probes: 16
  - name: neighbours
    run: search
    model: $index
    queries: data/fashion_mnist_test.zarr
    k: 10
    n_probes: 16
    refine: 4 # ranks 40 rows by their exact distances
