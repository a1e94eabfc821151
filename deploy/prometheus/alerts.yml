# `max` makes one alert of what several scraped gateways all report.
groups:
  # These need /metrics/streams, scraped with `honor_labels`. Each alert has the labels of the series itself.
  - name: bptt-streams
    rules:
      - alert: BpttIncident
        expr: bptt_stream_incident_open == 1 unless bptt_stream_muted == 1
        for: 3m  # At 15 seconds, the incident of a lone spike is over by then.
        keep_firing_for: 2m  # Through a restart of the gateway.
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} of {{ $labels.stream }} is away from what was expected."

      - alert: BpttStreamSilent
        # A series that has just come out of a mute gets time to be heard of again.
        # One whose sequence has ended has an infinite interval.
        expr: >-
          time() - bptt_stream_last_event_timestamp_seconds > 600
          unless time() - bptt_stream_last_event_timestamp_seconds < 3 * bptt_stream_interval_seconds
          unless max_over_time(bptt_stream_muted[5m]) == 1
        for: 1m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} of {{ $labels.stream }} has sent nothing for {{ $value | humanizeDuration }}."

      - record: bptt_stream:missing_since_seconds
        # The time of the first event without a value, which the rule takes from its own last result.
        expr: >-
          (bptt_stream:missing_since_seconds or bptt_stream_last_event_timestamp_seconds)
          and bptt_stream_missing unless bptt_stream_muted == 1

      - alert: BpttValuesMissing
        # Three events in a row span two intervals.
        expr: >-
          bptt_stream_last_event_timestamp_seconds - bptt_stream:missing_since_seconds > 600
          unless bptt_stream_last_event_timestamp_seconds - bptt_stream:missing_since_seconds
          < 2 * bptt_stream_interval_seconds
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} of {{ $labels.stream }} sends events, but no value of {{ $labels.column }}."

      - alert: BpttStreamsUnwatched
        expr: max by (model) (bptt_stream_columns_omitted) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some streams of {{ $labels.model }} are left out of the scrape. Raise BPTT_METRICS_MAX_COLUMNS."

  - name: bptt-training
    rules:
      - alert: BpttGradientsExploding
        expr: max by (model) (bptt_gradient_diagnosis{diagnosis="exploding"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Gradients of {{ $labels.model }} are exploding. Its diagnosis says what to change."

      - alert: BpttGradientsVanishing
        expr: max by (model) (bptt_gradient_diagnosis{diagnosis="vanishing"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Gradients of {{ $labels.model }} vanish, so it cannot learn from the past. Its diagnosis names a cell."

      - alert: BpttNotLearning
        expr: max by (model) (bptt_gradient_diagnosis{diagnosis="not_learning"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is not learning. Its diagnosis says why."

      - alert: BpttTrainingStalled
        expr: >-
          max by (model) (bptt_backlog_events) > 0
          unless max by (model) (increase(bptt_events_processed_total[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Events of {{ $labels.model }} are waiting and none is processed. See the workers' logs."

      - alert: BpttBacklogGrowing
        expr: >-
          max by (model) (min_over_time(bptt_backlog_events[5m]))
          > max by (model) (max_over_time(bptt_backlog_events[5m] offset 10m)) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Events of {{ $labels.model }} come faster than it learns. Add workers, or split its streams."

      - alert: BpttWorseThanNaive
        # On a random walk nothing beats naive, and skill hovers around 0.
        expr: max by (model) (bptt_forecast_skill) < -0.05
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} forecasts worse than repeating the last season. Check its data and gradients."

      - alert: BpttAnomalies
        expr: max by (model) (increase(bptt_anomalies_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} has found anomalies. The dashboard names their streams."

      - alert: BpttEventsDropped
        expr: max by (model, reason) (increase(bptt_events_dropped_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Events of {{ $labels.model }} could not be used: {{ $labels.reason }}. Its status has the fix."

      - alert: BpttEventsSetAside
        expr: max by (model) (increase(bptt_events_set_aside_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Events of {{ $labels.model }} crashed their trainer. Its set_aside list has the error."

  - name: bptt-service
    rules:
      - alert: BpttDown
        expr: max by (job) (up{job=~"bptt|bptt-streams"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway answers the job {{ $labels.job }}: the gateways or Redis are down."

      - alert: BpttNoTrainers
        expr: max(bptt_live_trainers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No trainer is alive. Events are accepted, and wait."

      - alert: BpttRedisFilling
        expr: max(bptt_redis_memory_used_bytes / bptt_redis_memory_limit_bytes) > 0.6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis is over 60% full, and by default events are refused at 70%."
