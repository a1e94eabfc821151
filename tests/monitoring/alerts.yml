# For `promtool test rules`. Each alert fires for the model "ill", and not for "well" or "brief".
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: an incident, unlike a lone spike's or a muted one
    interval: 15s
    input_series:
      - {series: 'bptt_stream_incident_open{model="ill", stream="s", host="a"}', values: 0x3 1x40 stale _x3 1x40 0x40}
      - {series: 'bptt_stream_incident_open{model="brief", stream="s"}', values: 0x3 1x10 0x100}
      - {series: 'bptt_stream_incident_open{model="drained", stream="s"}', values: 1x120}
      - {series: 'bptt_stream_muted{model="drained", stream="s"}', values: 1x120}
    promql_expr_test:
      - {expr: 'count(max_over_time(ALERTS{alertstate="firing"}[30m]))', eval_time: 30m, exp_samples: [{value: 1}]}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 13m, exp_samples: [{value: 1}]}
      - {expr: 'count(ALERTS)', eval_time: 26m, exp_samples: []}
    alert_rule_test:
      - eval_time: 20m
        alertname: BpttIncident
        exp_alerts:
          - exp_labels: {model: ill, stream: s, host: a, severity: critical}
            exp_annotations: {summary: ill of s is away from what was expected.}

  - name: silence, unlike that of a slow, an ended or a muted stream, and streams that are left out
    interval: 1m
    input_series:
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="ill"}', values: 0+60x5 300x20}
      - {series: 'bptt_stream_interval_seconds{model="ill"}', values: 60x25}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="well"}', values: 0+60x25}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="hourly"}', values: 0x25}
      - {series: 'bptt_stream_interval_seconds{model="hourly"}', values: 3600x25}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="ended"}', values: 0x25}
      - {series: 'bptt_stream_interval_seconds{model="ended"}', values: Inf+0x25}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="drained"}', values: 0x25}
      - {series: 'bptt_stream_muted{model="drained"}', values: 1x17 0x7}
      - {series: 'bptt_stream_columns_omitted{model="ill"}', values: 0x7 3x17}
      - {series: 'bptt_stream_columns_omitted{model="well"}', values: 0x25}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: []}
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BpttStreamSilent", model="ill"}', value: 1}
          - {labels: '{alertname="BpttStreamsUnwatched", model="ill"}', value: 1}

  - name: exploding, seen through two gateways
    interval: 1m
    input_series:
      - {series: 'bptt_gradient_diagnosis{model="ill", diagnosis="exploding", instance="a"}', values: 1x10}
      - {series: 'bptt_gradient_diagnosis{model="ill", diagnosis="exploding", instance="b"}', values: 1x10}
      - {series: 'bptt_gradient_diagnosis{model="brief", diagnosis="exploding"}', values: 0x7 1x2}
      - {series: 'bptt_gradient_diagnosis{model="well", diagnosis="healthy"}', values: 1x10}
    promql_expr_test:
      - expr: &firing count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="BpttGradientsExploding", model="ill"}', value: 1}]
    alert_rule_test:
      - eval_time: 10m
        alertname: BpttGradientsExploding
        exp_alerts:
          - exp_labels: {model: ill, severity: critical}
            exp_annotations: {summary: Gradients of ill are exploding. Its diagnosis says what to change.}

  - name: vanishing
    interval: 1m
    input_series:
      - {series: 'bptt_gradient_diagnosis{model="ill", diagnosis="vanishing"}', values: 1x40}
      - {series: 'bptt_gradient_diagnosis{model="well", diagnosis="vanishing"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="BpttGradientsVanishing", model="ill"}', value: 1}]}

  - name: not learning
    interval: 1m
    input_series:
      - {series: 'bptt_gradient_diagnosis{model="ill", diagnosis="not_learning"}', values: 1x70}
      - {series: 'bptt_gradient_diagnosis{model="slow", diagnosis="not_learning"}', values: 1x40 0x29}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}
      - {expr: *firing, eval_time: 70m, exp_samples: [{labels: '{alertname="BpttNotLearning", model="ill"}', value: 1}]}

  - name: stalled, unlike an idle or a busy model
    interval: 1m
    input_series:
      - {series: 'bptt_backlog_events{model="ill"}', values: 50x20}
      - {series: 'bptt_events_processed_total{model="ill"}', values: 0+100x5 500x14}
      - {series: 'bptt_backlog_events{model="idle"}', values: 0x20}
      - {series: 'bptt_events_processed_total{model="idle"}', values: 7x20}
      - {series: 'bptt_backlog_events{model="well"}', values: 50x20}
      - {series: 'bptt_events_processed_total{model="well"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="BpttTrainingStalled", model="ill"}', value: 1}]}

  - name: a growing backlog, unlike a backfill that drains
    interval: 1m
    input_series:
      - {series: 'bptt_backlog_events{model="ill"}', values: 0+1000x30}
      - {series: 'bptt_events_processed_total{model="ill"}', values: 0+100x30}
      - {series: 'bptt_backlog_events{model="well"}', values: 0x9 900000-10000x20}
      - {series: 'bptt_events_processed_total{model="well"}', values: 0+10000x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 21m, exp_samples: [{labels: '{alertname="BpttBacklogGrowing", model="ill"}', value: 1}]}
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="BpttBacklogGrowing", model="ill"}', value: 1}]}

  - name: worse than naive
    interval: 1m
    input_series:
      - {series: 'bptt_forecast_skill{model="ill"}', values: -0.3+0x70}
      - {series: 'bptt_forecast_skill{model="brief"}', values: -0.3+0.01x70}
      - {series: 'bptt_forecast_skill{model="well"}', values: -0.01+0x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 70m, exp_samples: [{labels: '{alertname="BpttWorseThanNaive", model="ill"}', value: 1}]}

  - name: anomalies and events set aside, which clear by themselves
    interval: 1m
    input_series:
      - {series: 'bptt_anomalies_total{model="ill"}', values: 0x4 1x90}
      - {series: 'bptt_anomalies_total{model="well"}', values: 9x95}
      - {series: 'bptt_events_set_aside_total{model="ill"}', values: 0x19 40x75}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="BpttAnomalies", model="ill"}', value: 1}]}
      - {expr: *firing, eval_time: 25m, exp_samples: [{labels: '{alertname="BpttEventsSetAside", model="ill"}', value: 1}]}
      - {expr: *firing, eval_time: 90m, exp_samples: []}

  - name: dropped events
    interval: 1m
    input_series:
      - {series: 'bptt_events_dropped_total{model="ill", reason="too_old"}', values: 0x4 3x90}
      - {series: 'bptt_events_dropped_total{model="well", reason="too_old"}', values: 9x95}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="BpttEventsDropped", model="ill"}', value: 1}]}
      - {expr: *firing, eval_time: 90m, exp_samples: []}

  - name: the service
    interval: 1m
    input_series:
      - {series: 'up{job="bptt", instance="a"}', values: 0x40}
      - {series: 'up{job="bptt", instance="b"}', values: 1x29 0x10}
      - {series: bptt_live_trainers, values: 2x4 0x4 2x30}
      - {series: bptt_redis_memory_used_bytes, values: 10x9 65x9 10x20}
      - {series: bptt_redis_memory_limit_bytes, values: 100x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 9m, exp_samples: [{labels: '{alertname="BpttNoTrainers"}', value: 1}]}
      - {expr: *firing, eval_time: 19m, exp_samples: [{labels: '{alertname="BpttRedisFilling"}', value: 1}]}
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="BpttDown"}', value: 1}]}

  - name: events without values, unlike a brief gap, one null of a slow stream, a stream that stopped or a muted one
    interval: 1m
    input_series:
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="ill"}', values: 0+60x40}
      - {series: 'bptt_stream_missing{model="ill"}', values: _x5 1x20 stale}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="brief"}', values: 0+60x40}
      - {series: 'bptt_stream_missing{model="brief"}', values: 1x8 stale 1x8 stale}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="slow"}', values: 0x14 900x14 1800x10}
      - {series: 'bptt_stream_interval_seconds{model="slow"}', values: 900x40}
      - {series: 'bptt_stream_missing{model="slow"}', values: 1x29 stale}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="stopped"}', values: 0x40}
      - {series: 'bptt_stream_missing{model="stopped"}', values: 1x40}
      - {series: 'bptt_stream_last_event_timestamp_seconds{model="drained"}', values: 0+60x40}
      - {series: 'bptt_stream_missing{model="drained"}', values: 1x25 stale}
      - {series: 'bptt_stream_muted{model="drained"}', values: 1x20 0x19}
    promql_expr_test:
      - expr: count by (model) (max_over_time(ALERTS{alertname="BpttValuesMissing"}[40m]))
        eval_time: 40m
        exp_samples: [{labels: '{model="ill"}', value: 1}]
      - {expr: 'count(ALERTS{alertname="BpttValuesMissing"})', eval_time: 15m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname="BpttValuesMissing"})', eval_time: 30m, exp_samples: []}
