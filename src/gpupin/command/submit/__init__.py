"""Turn a request into an sbatch script or Kubernetes manifests, and hand them to the scheduler."""
