# JupyterLab on one GPU, with a TensorBoard sidecar that reads the same volume:
#
#   gpuaas run workload.compose_launch name=notebook compose=@examples/jupyter/compose.yaml --node gpu1 \
#       secret_env.JUPYTER_TOKEN=@token.txt
#
# Add gpus.jupyter=4 for more GPUs than the file reserves.
services:
  jupyter:
    image: ${JUPYTER_IMAGE:-quay.io/jupyter/pytorch-notebook:cuda12-latest}
    environment:
      JUPYTER_TOKEN: ${JUPYTER_TOKEN:?give secret_env.JUPYTER_TOKEN}
    ports: ["8888:8888"]
    volumes: ["work:/home/jovyan/work"]
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  tensorboard:
    image: ${TENSORBOARD_IMAGE:-tensorflow/tensorflow:2.19.0}
    command: [tensorboard, --logdir, /work/runs, --bind_all]
    # It has no login of its own, so only the host can reach it.
    ports: ["127.0.0.1:6006:6006"]
    volumes: ["work:/work:ro"]
    restart: unless-stopped
    depends_on: [jupyter]

volumes:
  work:
