"""Collects the public surface: {heading: {name: {what is true of it}}}, in the names that users see.

73b6fa9/surface.txt holds the same for that release.
"""

import inspect
import pkgutil
import re
import typing
import warnings
from collections import defaultdict
from enum import EnumType
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer.main
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from prometheus_client.parser import text_string_to_metric_families

import slackwater.client
from slackwater.app.main import create_app
from slackwater.cli.main import app as cli
from slackwater.core.config import load_settings
from slackwater.core.errors import SlackwaterError
from tests.release.installation import connect
from tests.support.services import wait_for

REQUIRED = "required"
ROOT = Path(__file__).parents[2]

# What the docs and examples of 73b6fa9 name, apart from slackwater.client. Whatever moves keeps this name too.
DOCUMENTED = [
    "slackwater.app",
    "slackwater.engine",
    "slackwater.core.requests:EncodeRequest",
    "slackwater.core.requests:GenerateRequest",
    "slackwater.core.results:answer_of",
    "slackwater.engine.sequence:Sequence",
]
BENCHMARKS = (
    "affinity agents attach bulk coserving dashboard faults files gpu long_context operation queueing workloads"
)

_HEADER = """\
# The public surface of 73b6fa9. Nothing here may go away, and nothing may become required.
# The indented lines hold for each of the headings just above them. `{}` is a path parameter, `[]` an element of a list,
# `*` any key, `=x` an allowed value, and `oneOf:N` a choice between N kinds of object.
"""


def collect(site):
    """`site` is an `Installation`. Its unfinished work is run, so that every webhook and metric appears."""
    found = defaultdict(lambda: defaultdict(set))
    with connect(site.settings.database_url) as database:  # One pending delivery of each kind is enough.
        first = "SELECT min(d.id) FROM deliveries d JOIN events e ON e.id = d.event WHERE due_at > 0 GROUP BY type, url"
        database.execute(f"UPDATE deliveries SET due_at = NULL, state = 'failed' WHERE id NOT IN ({first})")
    site.finish()
    for part in (_routes, _commands, _settings, _metrics, _webhooks, _client, _documented):
        for heading, name, facts in part(site):
            names = found[heading]
            if name is not None:
                names[name].update(facts)
    return found


def breaks(then, now):
    """A sentence for each change that could break a user of `then`."""
    took_a_body = {heading.partition(" takes ")[0] for heading in then if " takes " in heading}
    first_bodies = {
        heading: {"body": set()}
        for heading in now
        if " takes " in heading and heading.partition(" takes ")[0] in then.keys() - took_a_body
    }
    for heading, old in (then | first_bodies).items():
        if heading not in now:
            yield f"{heading} is gone"
            continue
        new = now[heading]
        for name, facts in old.items():
            if name not in new:
                yield f"{heading}: {name} is gone"
            elif lost := {fact for fact in facts - new[name] if fact != REQUIRED and not fact.startswith("oneOf:")}:
                yield f"{heading}: {name} has lost {', '.join(sorted(lost))}"
        for name, facts in new.items():
            if REQUIRED in facts and REQUIRED not in old.get(name, ()):
                # A field of a new object, or of a new alternative, is asked only of those who use that.
                parent = name.rpartition(".")[0]
                if not parent or (parent in old and _alternatives(new[parent]) <= _alternatives(old[parent])):
                    yield f"{heading}: {name} is now required"


def _alternatives(facts):
    return max((int(fact.removeprefix("oneOf:")) for fact in facts if fact.startswith("oneOf:")), default=1)


def as_text(surface):
    headings_of = defaultdict(list)
    for heading, names in sorted(surface.items()):
        lines = "".join(f"    {'  '.join([name, *sorted(facts)])}\n" for name, facts in sorted(names.items()))
        headings_of[lines].append(heading)
    return "\n".join([_HEADER, *("\n".join(headings) + "\n" + lines for lines, headings in headings_of.items())])


def from_text(text):
    surface = {}
    for block in text.split("\n\n")[1:]:
        rows = [line.strip().split("  ") for line in block.splitlines() if line.startswith(" ")]
        for heading in (line for line in block.splitlines() if not line.startswith(" ")):
            surface[heading] = {name: set(facts) for name, *facts in rows}
    return surface


def _routes(site):
    """Every route is added to a second app, so that those which the OpenAPI document hides are described too."""
    shown = FastAPI()
    for route in iter_route_contexts(create_app(site.settings, site.store).routes):
        options = {name: getattr(route, name) for name in ("openapi_extra", "responses") if hasattr(route, name)}
        if options:
            shown.add_api_route(route.path, route.endpoint, methods=route.methods, **options)
        else:
            yield from ((f"route {method} {route.path}", None, ()) for method in route.methods)
    with warnings.catch_warnings(action="ignore"):  # about operation ids that repeat
        paths = shown.openapi()["paths"]
    components = site.http.get("/openapi.json").json()["components"]["schemas"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            heading = f"route {method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            schemas = components | operation.get("x-schemas", {})
            yield heading, None, ()
            for each in operation.get("parameters", ()):
                if each["in"] != "path":
                    name = f"{each['in']} {each['name']}"
                    yield heading, name, [REQUIRED] * each.get("required", False)
                    yield from ((heading, *field) for field in _fields(each["schema"], name, schemas, True))
            for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
                for field in _fields(content["schema"], "body", schemas, True):
                    yield f"{heading} takes {media_type}", *field
            for status, response in operation["responses"].items():
                for media_type, content in response.get("content", {}).items() if status != "422" else ():
                    for field in _fields(content["schema"], "body", schemas, False) if content.get("schema") else ():
                        yield f"{heading} answers {status} {media_type}", *field


def _fields(schema, at, schemas, is_request):
    """Each field of a JSON schema by its path, with its types and values, and in a request whether it is required."""

    def alternatives(schema):
        if "$ref" in schema:
            return alternatives(schemas[schema["$ref"].rpartition("/")[2]])
        members = schema.get("anyOf") or schema.get("oneOf")
        return [each for member in members for each in alternatives(member)] if members else [schema]

    choices = alternatives(schema)
    if is_request and (objects := sum("properties" in each for each in choices)) > 1:
        yield at, [f"oneOf:{objects}"]
    for each in choices:
        values = [each["const"]] if "const" in each else each.get("enum", ())
        kinds = [each["type"]] if "type" in each and not values else []
        # A client does not break when an answer stops being null.
        yield at, [*(kind for kind in kinds if is_request or kind != "null"), *(f"={value}" for value in values)]
        for name, field in each.get("properties", {}).items():
            yield f"{at}.{name}", [REQUIRED] * (is_request and name in each.get("required", ()))
            yield from _fields(field, f"{at}.{name}", schemas, is_request)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(each.get(keyword), dict) and each[keyword]:
                yield from _fields(each[keyword], at + suffix, schemas, is_request)


def _commands(_, command=None, heading="command slackwater"):
    command = command or typer.main.get_command(cli)
    yield heading, None, ()
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = [REQUIRED] * each.required + ["repeatable"] * (each.multiple or each.nargs == -1)
        if isinstance(kind := each.type_descriptor.annotation, EnumType):
            facts += [f"={choice.value}" for choice in kind]
        if each in arguments:
            yield heading, f"argument {arguments.index(each) + 1}", facts
        else:
            for flag in (*each.opts, *each.secondary_opts):
                yield heading, flag, [*facts, "switch" if each.is_flag else "value"]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(_, subcommand, f"{heading} {name}")


def _settings(site):
    """A name counts if it is read: a value that no setting takes is then refused by that name."""

    def refusal(flags, environment):
        try:
            load_settings(flags, environment)
        except SlackwaterError as error:
            return str(error)
        return ""

    file = site.settings.data_dir / "settings.toml"
    for flag in (flag for each in typer.main.get_command(cli).commands["serve"].params for flag in each.opts):
        name = flag.removeprefix("--").replace("-", "_")
        if (variable := f"SLACKWATER_{name.upper()}") in refusal({}, {variable: "\0"} if name != "config" else {}):
            yield "environment variables", variable, ()
        for key in {name, name.replace("_", "-")}:
            file.write_text(f'{key} = "\\u0000"')
            if " must be " in refusal({"config": file}, {}):
                yield "TOML keys", key, ()
    if "missing.toml" in refusal({}, {"SLACKWATER_CONFIG": str(file.with_name("missing.toml"))}):
        yield "environment variables", "SLACKWATER_CONFIG", ()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLACKWATER_URL", site.url)
        patch.setenv("SLACKWATER_API_KEY", site.facts["keys"]["alice"])
        with slackwater.client.Client() as client:
            if client.url == site.url and client.models():
                yield from (("environment variables", f"SLACKWATER_{name}", ()) for name in ("URL", "API_KEY"))


def _metrics(site):
    wait_for(lambda: site.http.get("/health/ready", params={"model": "m"}).is_success)
    site.run({"prompt": "one two three", "stream": True}).raise_for_status()
    wait_for(lambda: 'outcome="' in site.admin.get("/metrics").text)
    for family in text_string_to_metric_families(site.admin.get("/metrics").text):
        for sample in (each for each in family.samples if not each.name.endswith("_created")):
            values = [
                f"{label}={sample.labels[label]}" for label in sample.labels.keys() & {"tier", "state", "outcome"}
            ]
            yield "metrics", sample.name, [family.type, *(f"label:{label}" for label in sample.labels), *values]


def _webhooks(site):
    def leaves(value, at):
        if isinstance(value, dict):
            return [leaf for key, each in value.items() for leaf in leaves(each, f"{at}.{key}")]
        return [(at, ["string" if isinstance(value, str) else "number"])]

    for post in site.receiver.posts:
        pushed = "type" not in post.event
        heading = f"webhook {post.event.get('body', post.event)['type']}" + " to a Cloudflare Queue" * pushed
        yield from ((heading, *leaf) for leaf in leaves(post.event, "body"))
        for name in post.headers:
            if name.startswith(("webhook-", "authorization", "content-type")):
                yield heading, f"header {name}", ()


def _client(site):
    client = slackwater.client
    with client.Client(site.url, "key") as instance:
        instances = {"Client": instance, "ApiError": client.ApiError("message", 400)}
    for name in client.__all__:
        heading, value = f"python slackwater.client.{name}", getattr(client, name)
        yield heading, None, ()
        if not hasattr(value, "__struct_fields__"):  # Users read those, and never build them.
            yield from _parameters(f"{heading}()", value)
        if inspect.isclass(value):
            for base in (*client.__all__, "Exception"):
                if (
                    base != name
                    and inspect.isclass(parent := getattr(client, base, Exception))
                    and issubclass(value, parent)
                ):
                    yield heading, f"subclass of {base}", ()
            yield from _members(heading, value, "")
            attributes = vars(instances[name]) if name in instances else ()
            yield from ((heading, each, ["attribute"]) for each in attributes if not each.startswith("_"))


def _members(heading, kind, prefix):
    """Also the fields of the fields whose classes the package does not export."""
    hints = typing.get_type_hints(kind)
    for name in dir(kind):
        if (name.startswith("_") and name not in ("__enter__", "__exit__")) or hasattr(Exception, name):
            continue
        is_method = inspect.isfunction(member := getattr(kind, name))
        yield heading, prefix + name, ["method" if is_method else "attribute"]
        if is_method and not name.startswith("_"):
            yield from _parameters(f"{heading}.{name}()", member)
        for inner in (hints[name], *typing.get_args(hints[name])) if name in hints else ():
            if hasattr(inner, "__struct_fields__") and inner.__name__ not in slackwater.client.__all__:
                yield from _members(heading, inner, f"{prefix}{name}.")


def _parameters(heading, function):
    if inspect.isclass(function) and not inspect.isfunction(function.__init__):
        return
    yield heading, None, ()
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters, 1):
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts = [REQUIRED] * (each.default is each.empty) + ["keyword"] * (each.kind is not each.POSITIONAL_ONLY)
            yield heading, each.name, facts + [f"position:{position}"] * (each.kind is not each.KEYWORD_ONLY)


def _documented(_):
    """The docs name these without their optional arguments, so only the required ones are held."""
    for name in DOCUMENTED:
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        yield (heading := f"python {name.replace(':', '.')}"), None, ()
        if callable(value):
            yield from (each for each in _parameters(heading, value) if REQUIRED in each[2])
    for name in (f"benchmarks.{each}" for each in BENCHMARKS.split()):
        if (spec := find_spec(name)) and (
            find_spec(f"{name}.__main__")
            if spec.submodule_search_locations
            else "__main__" in Path(spec.origin).read_text()
        ):
            yield f"python -m {name}", None, ()
    for file in (ROOT / "examples").glob("*.*"):
        yield (heading := f"file examples/{file.name}"), None, ()
        yield from ((heading, name, ()) for name in re.findall(r"^export function (\w+)", file.read_text(), re.M))
