# docs/reference/monitoring.md gives the remedy for each alert. Every process exports the queue, hence the `max`.
groups:
  - name: haloq-memory
    rules:
      # The plan keeps a fifteenth of the memory free, so 2% means that giving memory back was not enough.
      - alert: HaloqMemoryNearOom
        expr: haloq_memory_headroom_low_water_bytes < 0.02 * min without (limit) (haloq_memory_limit_bytes)
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} was down to {{ $value | humanize1024 }}B of memory"

      - alert: HaloqOomKill
        expr: max without (scope) (increase(haloq_oom_kills_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The kernel killed a process on {{ $labels.instance }} for want of memory"

      - alert: HaloqSwappingOut
        expr: sum without (device) (rate(haloq_swap_out_bytes_total[5m])) > 256 * 1024
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} swaps out {{ $value | humanize1024 }}B a second"

  - name: haloq-gpu
    rules:
      - alert: HaloqGpuHot
        expr: haloq_gpu_temperature_celsius >= 90
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.instance }} is at {{ $value }} degrees Celsius"

      # A driver that has lost its GPU stops answering, while the worker still does.
      - alert: HaloqGpuLost
        expr: >
          (haloq_worker_healthy and last_over_time(haloq_gpu_temperature_celsius[1h]))
          unless haloq_gpu_temperature_celsius
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The GPU of {{ $labels.instance }} no longer answers"

  - name: haloq-work
    rules:
      # Busy seconds move with every row tile, so a long prefill is progress. A wait for memory is not.
      - alert: HaloqNoProgress
        expr: >
          max(haloq_queue_requests) > 0
          unless sum(rate(haloq_prefill_seconds_total[5m]) + rate(haloq_decode_seconds_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests wait, and no worker computes

      - alert: HaloqWorkerStuck
        expr: >
          haloq_worker_healthy == 0
          or (haloq_worker_requests > 0
            unless rate(haloq_prefill_seconds_total[5m]) + rate(haloq_decode_seconds_total[5m]) > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The worker {{ $labels.instance }} makes no progress"

      - alert: HaloqBatchBlocked
        expr: max(haloq_queue_blocked_batches) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A batch needs a model or a context that no worker has

      - alert: HaloqRestartLoop
        expr: increase(haloq_engine_restarts_total[1h]) + changes(haloq_worker_start_time_seconds[1h]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} or its engine restarts again and again"

      # A box may finish only a dozen long requests an hour, so the windows are long and the counts small.
      - alert: HaloqManyFailures
        expr: >
          sum(increase(haloq_requests_total{outcome=~"failed|refused"}[1h])) >= 3
          > 0.1 * sum(increase(haloq_requests_total[1h]))
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the last hour's requests failed or were refused

      - alert: HaloqManyCutOff
        expr: >
          sum(increase(haloq_requests_total{outcome="cut_off"}[1h])) >= 3
          > 0.2 * sum(increase(haloq_requests_total[1h]))
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the last hour's answers ended at the token limit

      - alert: HaloqScheduleMissed
        expr: >
          max(haloq_schedule_overdue_seconds) > 600
          or max(increase(haloq_schedule_missed_firings_total[1h])) > 0
          or max(increase(haloq_schedule_failed_firings_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A schedule did not fire when it was due

  - name: haloq-service
    rules:
      - alert: HaloqDown
        expr: up{job=~"haloq.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: HaloqRedisUnreachable
        expr: haloq_redis_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis"

      # Feeding a large source fills Redis to 60% by design.
      - alert: HaloqRedisNearFull
        expr: max(haloq_redis_used_bytes / haloq_redis_limit_bytes) > 0.8
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Redis is {{ $value | humanizePercentage }} full"

      - alert: HaloqRedisNotPersisting
        expr: min(haloq_redis_persisting) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Redis cannot write to its disk

      # The model fills most of a disk, so the share alone would be no news.
      - alert: HaloqDiskNearFull
        expr: haloq_disk_available_bytes < 20 * 1024^3 < 0.1 * haloq_disk_size_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left"
