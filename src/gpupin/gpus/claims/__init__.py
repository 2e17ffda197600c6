"""The locked files and sockets that tell other jobs which GPUs one has."""
