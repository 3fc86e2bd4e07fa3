"""The server keeps the routes, fields and metrics of every release."""

from .fields import differences
from .harness import read_json, releases, serving


def route_differences(server, case):
    response = server.request(case["route"], case.get("body"), case.get("with_key", True))
    if (response.status, response.content_type) != (case["status"], case["content_type"]):
        return [f"it answers {response.status} with {response.content_type}"]
    problems = differences(response.document(), case)
    for field in case.get("request_fields", []):
        if not server.reads_field(case["route"], case["body"], field):
            problems.append(f"the request's {field} is ignored")
    return problems


def metric_differences(metrics, recorded_metrics):
    problems = []
    for name, recorded in recorded_metrics.items():
        if name not in metrics:
            problems.append(f"{name} is missing")
        elif metrics[name]["type"] != recorded["type"] or not set(recorded["labels"]) <= set(
            metrics[name]["labels"]
        ):
            problems.append(f"{name} was {recorded}, and is {metrics[name]}")
    return problems


def test_the_server_keeps_its_interface(inputs):
    """It is one test for all releases, so that only one server starts, even on several workers."""
    problems = []
    with serving() as server:
        for release in releases():
            recorded = read_json(release / "server.json")
            problems += differences(server.summary, recorded["stdout"])
            for name, case in recorded["requests"].items():
                problems += [f"{name}: {problem}" for problem in route_differences(server, case)]
            problems += metric_differences(server.metrics(), recorded["metrics"])
        server.process.terminate()
        exit_code = server.process.wait(60)

    assert problems == []
    assert exit_code == 0
