# vLLM, kvloft, Prometheus and Grafana on one machine with an NVIDIA GPU:
#   docker compose -f deploy/compose/compose.yaml up
# vLLM answers on http://localhost:8000, and the dashboard is at http://localhost:3000.
name: kvloft

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}

services:
  kvloft:
    <<: *confined
    build: ../..
    # It restarts the daemon inside the container, whose end would be that of the pool.
    entrypoint: [kvloft-sidecar]
    command:
      - --metrics=0.0.0.0:9464
      - --memory=8GiB
      - --memory-path=/pool
      - --tier=type=disk,path=/var/cache/kvloft,size=32GiB
    # vLLM's own user. The daemon shares it, for the socket and for CUDA IPC.
    user: "2000:0"
    read_only: true
    restart: unless-stopped
    stop_grace_period: 80s
    deploy: *gpus
    tmpfs: ["/pool:size=9g,uid=2000,mode=0700"]
    volumes: ["socket:/run/kvloft", "disk:/var/cache/kvloft"]

  # Puts the connector where the stock image of vLLM finds it. A new volume is root's.
  connector:
    <<: *confined
    build: ../..
    entrypoint: [cp, -R, /usr/local/share/kvloft/python/., /opt/kvloft/]
    command: []
    user: "0:0"
    read_only: true
    network_mode: none
    healthcheck: {disable: true}
    volumes: ["connector:/opt/kvloft"]

  # It does not depend on kvloft, and serves without it.
  vllm:
    <<: *confined
    image: vllm/vllm-openai:v0.35.0
    command:
      - ${MODEL:-Qwen/Qwen3-8B}
      - --max-model-len=24576
      - --gpu-memory-utilization=0.9
      - --kv-transfer-config
      - '{"kv_connector": "KvloftConnector", "kv_role": "kv_both"}'
    environment:
      PYTHONPATH: /opt/kvloft
      KVLOFT_ADDRESS: unix:///run/kvloft/kvloft.sock
      HF_TOKEN:
    user: "2000:0"
    working_dir: /home/vllm
    shm_size: 2g
    deploy: *gpus
    depends_on:
      connector: {condition: service_completed_successfully}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["socket:/run/kvloft:ro", "connector:/opt/kvloft:ro", "home:/home/vllm"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}
      - {source: alerts, target: /etc/prometheus/alerts.yaml}
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/kvloft.json
    configs:
      - {source: datasource, target: /etc/grafana/provisioning/datasources/prometheus.yaml}
      - {source: dashboard, target: /etc/grafana/kvloft.json}
    ports: ["127.0.0.1:3000:3000"]

volumes:
  socket:
  disk:
  connector:
  home:

configs:
  alerts: {file: ../helm/kvloft/monitoring/alerts.yaml}
  dashboard: {file: ../helm/kvloft/monitoring/dashboard.json}
  prometheus:
    content: |
      global: {scrape_interval: 5s}
      rule_files: [alerts.yaml]
      scrape_configs:
        - {job_name: kvloft, static_configs: [{targets: ["kvloft:9464"]}]}
        - {job_name: vllm, static_configs: [{targets: ["vllm:8000"]}]}
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - name: Prometheus
          type: prometheus
          access: proxy
          url: http://prometheus:9090
          isDefault: true
          jsonData: {timeInterval: 5s}
