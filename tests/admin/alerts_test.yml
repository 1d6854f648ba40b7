# For `promtool test rules`. All is well for ten minutes, and then everything goes wrong.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="partywall", instance="g"}', values: 1x10 0x70 }
      - { series: 'partywall_state{instance="g", model="q", role="primary", state="quarantined"}', values: _x11 1x70 }
      - { series: 'partywall_state{instance="g", model="m", role="primary", state="serving"}', values: 1x80 }
      - { series: 'partywall_protection{instance="g", model="m", role="primary", protection="guarded"}', values: 1x10 stale }
      - { series: 'partywall_protection{instance="g", model="m", role="primary", protection="partitioned"}', values: _x11 1x70 }
      - { series: 'partywall_gateway_closed{instance="g"}', values: 0x10 1x70 }
      - { series: 'partywall_ledger_failing{instance="g"}', values: 0x10 1x70 }
      - { series: 'partywall_reload_refused{instance="g"}', values: 0x10 1x70 }
      - { series: 'partywall_sentinel_timestamp_seconds{instance="g", model="m"}', values: 0x80 }
      - { series: 'partywall_replica_up{model="m", role="primary", replica="r"}', values: 1x10 0x70 }
      - { series: 'partywall_replica_up{model="m", role="primary", replica="drained"}', values: 0x80 }
      - { series: 'partywall_replica_draining{model="m", role="primary", replica="drained"}', values: 1x80 }
      - { series: 'partywall_responses_total{route="/v1/completions", status="200"}', values: 0+100x80 }
      - { series: 'partywall_responses_total{route="/ready", status="503"}', values: 0+100x80 }
      - { series: 'partywall_responses_total{route="/v1/completions", status="503"}', values: 0x10 0+5x70 }
      - { series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="m", le="1"}', values: 0+9x10 90x70 }
      - { series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="m", le="10"}', values: 0+9x80 }
      - { series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="m", le="+Inf"}', values: 0+9x80 }
      - { series: 'partywall_task_deaths_total{instance="g", task="sentinel"}', values: _x65 1x15 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 10m, exp_samples: [] }
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{ value: 11 }]
