# EXPORT_DIR=$PWD/export docker compose -f configs/serving/compose.yaml up
services:
  captioner:
    # Set SERVING_VERSION to the newest tag: TensorFlow guarantees compatibility only for a server
    # at or above the version that wrote the export (2.22). See docs/serving.md.
    image: tensorflow/serving:${SERVING_VERSION:-2.20.0}
    # The image has no arm64 build; other hosts run it under emulation.
    platform: linux/amd64
    entrypoint: tensorflow_model_server
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/config/models.config
      - --model_config_file_poll_wait_seconds=30
      # Without this, a label in models.config stops the server at startup, when no version is loaded.
      - --allow_version_labels_for_unavailable_models=true
      # The client's default --timeout. The server's default is 30 s.
      - --rest_api_timeout_in_ms=60000
      # These bound the concurrent requests, and so the memory: at most 4 REST requests (one thread
      # is the event loop) and 4 gRPC calls, of up to 0.74 GB each. Both default to 4 threads a CPU.
      - --rest_api_num_threads=5
      - --grpc_max_threads=4
      # To merge requests, read batching.config and then add both of these:
      # - --enable_batching=true
      # - --batching_parameters_file=/config/batching.config
    ports:
      # TF Serving has no authentication: put a proxy in front before opening these to a network.
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - ${EXPORT_DIR:?set it to the absolute path given to wsuic export --output}:/models/captioner:ro
      - ./:/config:ro
    mem_limit: 8g
    restart: unless-stopped
