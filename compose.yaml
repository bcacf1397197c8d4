services:
  kernelgate:
    build: .
    image: kernelgate
    init: true  # reaps what a probe that crashed leaves behind
    restart: unless-stopped
    environment:
      KERNELGATE_TOKEN: ${KERNELGATE_TOKEN:?set it to a long random secret}
      KERNELGATE_ALERTS: ${KERNELGATE_ALERTS:-}
      KERNELGATE_DATABASE_URL: ${KERNELGATE_DATABASE_URL:-}  # by default, SQLite in the volume
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - state:/var/lib/kernelgate
      # Your watchlist.yaml and ops. Mount the folder: a mounted file goes stale when an editor replaces it.
      # - ./config:/etc/kernelgate:ro
    shm_size: 1gb  # NCCL needs more than the default 64 MB
    stop_grace_period: 30s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  state:
