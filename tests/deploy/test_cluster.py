"""The Kubernetes manifests, alert rules and dashboard, against their tools and the real metrics."""

import json
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

from stokehold import Client
from stokehold.background import blocking
from stokehold_cli.main import app
from stokehold_core.services.metrics import fleet_metrics
from stokehold_core.settings.fleet import load_fleet
from stokehold_core.store import Store
from tests.support import fake_model
from tests.tools import tool

DEPLOY = Path(__file__).parents[2] / "deploy"
KUBERNETES = "1.34"


@pytest.fixture(scope="module")
def manifests():
    return list(yaml.safe_load_all(subprocess.check_output([tool("kubectl"), "kustomize", DEPLOY])))


def of_kind(manifests, *kinds):
    return {each["metadata"]["name"]: each["spec"] for each in manifests if each["kind"] in kinds}


def promtool(*arguments, **options):
    ran = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def scaling_queries(manifests):
    scalers = of_kind(manifests, "ScaledObject").values()
    return [trigger["metadata"]["query"] for scaler in scalers for trigger in scaler["triggers"]]


def test_the_manifests_fit_kubernetes_schemas(manifests):
    built_in = [each for each in manifests if each["kind"] not in ("ScaledObject", "PodMonitor")]
    assert len(built_in) == 10
    for manifest in built_in:
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)


def test_each_pod_runs_a_command_that_parses(manifests):
    for spec in of_kind(manifests, "Deployment").values():
        name, *arguments = spec["template"]["spec"]["containers"][0]["args"]
        given = get_command(app).commands[name].make_context(name, arguments).params
        (port,) = spec["template"]["spec"]["containers"][0]["ports"]
        assert (
            given.get("probes") or f"{given['host']}:{given['port']}"
        ) == f"0.0.0.0:{port['containerPort']}"


def test_each_model_scales_its_own_workers_on_its_tasks_and_bulk_rows_down_to_zero(manifests, tmp_path):
    models = list(load_fleet(DEPLOY / "fleet.toml").models)
    series, expectations = [], []
    for scale, model in enumerate(models, 1):
        scaler = of_kind(manifests, "ScaledObject")[f"stokehold-worker-{model}"]
        workers = of_kind(manifests, "Deployment")[scaler["scaleTargetRef"]["name"]]
        assert workers["template"]["metadata"]["labels"]["stokehold/model"] == model
        assert scaler["minReplicaCount"] == 0
        for gateway in "ab":
            for name, labels, value in (
                ("waiting", 'priority="low"', 1),
                ("waiting", 'priority="bulk"', 2),
                ("running", "", 4),
            ):
                selector = f'stokehold_tasks_{name}{{model="{model}",pod="{gateway}",{labels}}}'
                series.append({"series": selector, "values": f"{value * scale} 0"})
            selector = f'stokehold_bulk_rows_left{{model="{model}",pod="{gateway}"}}'
            series.append({"series": selector, "values": f"{10**7 * scale} 0"})
        tasks, rows = (trigger["metadata"] for trigger in scaler["triggers"])
        assert 10**7 / int(rows["threshold"]) > 1
        for trigger, busy in ((tasks, 7 * scale), (rows, 10**7 * scale)):
            for moment, total in (("0m", busy), ("1m", 0)):
                samples = [{"value": total}]
                expectations.append({"expr": trigger["query"], "eval_time": moment, "exp_samples": samples})
    case = {"interval": "1m", "input_series": series, "promql_expr_test": expectations}
    (tmp_path / "scaling.yml").write_text(yaml.safe_dump({"tests": [case]}))
    promtool("test", "rules", tmp_path / "scaling.yml")


def test_the_alerts_fire_when_they_should():
    cases = Path(__file__).with_name("alerts_test.yml")
    promtool("test", "rules", cases)
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "alerts.yml").read_text())
    assert [alert for alert in alerts if alert not in cases.read_text()] == []


def test_every_query_parses_and_names_only_metrics_and_labels_that_are_exported(
    manifests, supervise, redis_server, tmp_path
):
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for p in panels for target in p["targets"]]
    queries += [
        rule["expr"] for rule in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
    ]
    queries += scaling_queries(manifests)
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")

    async def scrape():
        async with Store(redis_server.url) as store:
            return (await fleet_metrics(store)).decode()

    supervise(m=fake_model())
    with Client(redis_server.url) as client:
        client.run(["a", ""], tmp_path / "out", model="m", task="embed")
    text = blocking(scrape)
    promtool("check", "metrics", input=text)
    exported = {
        s.name: set(s.labels) for family in text_string_to_metric_families(text) for s in family.samples
    }
    for query in (query for query in queries if "vllm:" not in query):  # tests/vllm has those
        names = re.findall(r"stokehold_\w+", query)
        assert names and set(names) <= set(exported), query
        labels = re.findall(r"(\w+)=", query) + re.findall(
            r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))
        )
        assert set(labels) <= set().union(*(exported[name] for name in names)), query
