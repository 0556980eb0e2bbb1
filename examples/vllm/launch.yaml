# vLLM's OpenAI-compatible server on two of a node's GPUs:
#
#   gpuaas run workload.oci_launch -f examples/vllm/launch.yaml --node gpu1 \
#       secret_env.VLLM_API_KEY=@api-key.txt
#
# For a private copy of the image, add:
#
#       image=registry.example.com/ml/vllm:v0.8.5 registry_auth.username=ci registry_auth.password=@token.txt
name: vllm
image: vllm/vllm-openai:v0.8.5
command: [--model, Qwen/Qwen2.5-7B-Instruct, --tensor-parallel-size, "2"]
gpus: 2
ports: ["8000:8000"]
mounts:
  # A volume, so that the weights outlive the container. A folder such as /data/models works too.
  - { source: weights, target: /root/.cache/huggingface }
restart: unless-stopped
readiness: { port: 8000, path: /health, timeout_seconds: 1800 }
