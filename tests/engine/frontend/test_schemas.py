"""What the grammar of a rewritten schema allows, and what the validator then accepts."""

import json
import random
import socket

import jsonschema
import pytest

from slackwater.engine.frontend.schema_worker import NEEDS_REWRITE, SchemaWorker
from slackwater.engine.frontend.schemas import json_rule
from tests.support.byte_grammars import allows, matcher, random_answer
from tests.support.schema_corpus import pydantic_schemas, zod_schemas

BOOLEAN, STRING = {"type": "boolean"}, {"type": "string"}
LOOKAHEAD = STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}


def having(**properties):
    return {"type": "object", "properties": properties}


def problem(schema):
    reply = SchemaWorker().check(json.dumps(schema).encode())
    return "" if reply == NEEDS_REWRITE else reply


def violation(schema, answer):
    return SchemaWorker().violation(json.dumps(schema).encode(), answer)


@pytest.mark.parametrize("corpus", [pydantic_schemas, zod_schemas])
def test_generated_schemas_run_and_random_answers_get_the_verdict_of_another_validator(corpus):
    schemas, dice = corpus(), random.Random(0)
    refusals = {name: reason for name, schema in schemas.items() if (reason := problem(schema))}
    assert len(schemas) > 100 and len(refusals) <= 0.02 * len(schemas), refusals
    assert all(reason.startswith("at `properties.x") for reason in refusals.values()), refusals
    verdicts = []
    for name, schema in schemas.items():
        if name not in refusals:
            compiled, oracle = matcher(f"start: {json_rule(schema)}"), jsonschema.validators.validator_for(schema)
            for answer in filter(None, (random_answer(compiled, dice, 200) for _ in range(3))):
                verdicts.append(not violation(schema, answer))
                if "emoji" not in name:  # Python's `re` has no Unicode properties.
                    assert verdicts[-1] == oracle(schema).is_valid(json.loads(answer)), (name, answer)
    assert sum(verdicts) > 0.99 * len(verdicts) > 2.5 * len(schemas)


def variant(tag):
    return having(kind={"const": tag, "default": tag}, old=BOOLEAN)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (having(a=having(b=BOOLEAN)), [{"a": {"b": True}}, {}], [{"z": 1}, {"a": {"z": 1}}]),
        (having(a=BOOLEAN) | {"additionalProperties": True}, [{"a": True, "z": 1}], [{"a": 1}]),
        (having(a=BOOLEAN) | {"required": ["b"]}, [{"b": 1}], [{"b": 1, "z": 1}]),
        (having(a=BOOLEAN) | {"required": ["a"], "minProperties": 2}, [{"a": True, "z": 1}], [{"a": True}]),
        (having(a=BOOLEAN) | {"enum": [{"z": 1}]}, [{"z": 1}], [{}]),
        (having(), [{"z": 1}], [[]]),
        (
            {"allOf": [having(a=BOOLEAN), having(b=having(c=BOOLEAN))]},
            [{"a": True, "b": {}}],
            [{"z": 1}, {"b": {"z": 1}}],
        ),
        (
            {"allOf": [having(a=having(b=BOOLEAN)), having(a=having(c=BOOLEAN))]},
            [{"a": {"b": True, "c": True}}],
            [{"z": 1}],
        ),
        (
            having(a={"$ref": "#/x/base"}, b={"$ref": "#/x/base"} | having(d=BOOLEAN))
            | {"x": {"base": having(c=BOOLEAN)}},
            [{"a": {"c": True}, "b": {"c": True, "d": True}}],
            [{"a": {"d": True}}, {"b": {"z": 1}}],
        ),
        (having(a=BOOLEAN) | {"if": {"required": ["a"]}, "then": having(b=STRING)}, [{"a": True, "b": ""}], [{"z": 1}]),
        ({"oneOf": [variant("cat"), variant("dog")]}, [{"kind": "dog"}], [{}, {"old": True}]),
        (
            {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": BOOLEAN},
            [{"b": True}],
            [{"z": True}, {"a": 1}],
        ),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, [{"ab": 1}], [{"b": 1}]),
        (
            {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True, "minItems": 1},
            [["b", "a"]],
            [["a", "a"], []],
        ),
        (STRING | {"format": "path", "maxLength": 2}, ["/a"], ["/ab"]),
        (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        ({"anyOf": [{"type": "number"}, LOOKAHEAD]}, [1.5], ["."]),
        (STRING | {"format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.org$"}, ["a@b.org"], [".a@b.org", "a@b.com"]),
        (STRING | {"pattern": r"^(?=.*\d)(?=.*[a-z]).{3}$"}, ["a-1"], ["abc", "123", "a1"]),
        (STRING | {"pattern": r"\A[\w-.[]{,2}[[:digit:]]{x}[^]\Z"}, ["-[1{x}\n"], ["+1{x}a", "aa{x}a"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1e308}, [1], [0]),
        (
            {"type": "array", "items": [BOOLEAN], "additionalItems": False, "description": None},
            [[True]],
            [[1], [True, 1]],
        ),
        (
            having(a=having(b=BOOLEAN), c={"$ref": "#/properties/a"}, d={"$ref": "#"}),
            [{"d": {"c": {"b": True}}}],
            [{"c": 1}],
        ),
        (
            having(a={"$ref": "b.json#c"})
            | {"$id": "https://a.invalid/a.json", "$defs": {"b": {"$id": "b.json", "$anchor": "c"} | BOOLEAN}},
            [{"a": True}],
            [{"a": 1}],
        ),
        (
            having(format=STRING, const=STRING | {"format": "path"}, pattern=BOOLEAN),
            [{"format": "", "const": ""}],
            [{"pattern": 1}],
        ),
        (having(a=having(b={"$ref": "#"}) | {"id": "Named"}), [{"a": {"b": {"a": {}}}}], [{"a": {"b": {"b": {}}}}]),
        ({"const": {"$ref": "#/nothing", "uniqueItems": True}}, [{"$ref": "#/nothing", "uniqueItems": True}], [{}]),
    ],
)
def test_the_grammar_keeps_a_schemas_meaning(schema, allowed, forbidden):
    assert problem(schema) == ""
    grammar = f"start: {json_rule(schema)}"
    for answer in map(json.dumps, allowed):
        assert allows(grammar, answer) and not violation(schema, answer), answer
    assert not [answer for answer in forbidden if allows(grammar, json.dumps(answer))]


@pytest.mark.parametrize(
    ("rule", "valid", "invalid"),
    [
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"contains": STRING}, [1, ""], [1]),
        ({"not": STRING}, 1, ""),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
        ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
        ({"propertyNames": {"not": {"const": "a"}}}, {"b": 1}, {"a": 1}),
        (having(a=BOOLEAN, b=BOOLEAN) | {"minProperties": 1}, {"a": True}, {}),
        (STRING | {"format": "hostname", "pattern": "^(?!www)"}, "a.org", "www.org"),
    ],
)
def test_a_rule_that_the_grammar_lacks_is_held_by_validation(rule, valid, invalid):
    schema, (valid, invalid) = having(x=rule), (json.dumps({"x": each}) for each in (valid, invalid))
    assert problem(schema) == "" and allows(f"start: {json_rule(schema)}", invalid)
    assert violation(schema, valid) == "" and violation(schema, invalid).startswith("at `x`")


def test_numbers_are_validated_as_they_were_written():
    assert violation({"multipleOf": 0.01, "maximum": 0.07}, "0.07") == ""
    assert "maximum" in violation({"maximum": 10**20}, str(10**20 + 1))
    assert [violation({}, text) for text in ("NaN", "{", "")] == ["it is not JSON"] * 3


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (LOOKAHEAD, "x.pattern`, a negative lookahead"),
        ({"anyOf": [LOOKAHEAD, {"type": "null"}]}, "x.anyOf.0.pattern`, a negative lookahead"),
        (STRING | {"pattern": r"(a)\1"}, "x.pattern`, a backreference"),
        (STRING | {"pattern": "(a"}, 'x.pattern`, JSON Schema does not allow "(a"'),
        ({"type": "sting"}, 'x.type`, JSON Schema does not allow "sting"'),
        ({"items": {"minLength": "3"}}, "x.items.minLength`, JSON Schema does not allow"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "x`, Unsatisfiable schema: minimum"),
        ({"patternProperties": {"(?!a)": {}}}, "x`, regex parse error: look-around"),
        ({"$ref": "#/$defs/absent"}, "x.$ref`, the reference is to nothing"),
    ],
)
def test_a_refusal_names_the_field_and_the_reason(field, words):
    assert f"at `properties.{words}" in problem(having(a=BOOLEAN, x=field) | {"required": ["x"]})


def test_nothing_that_a_schema_names_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for schema in ({"$ref": url}, {"not": {"$ref": url}}, {"$id": url, "items": {"$ref": "other.json"}}):
            assert "none is fetched" in problem(schema) and "none is fetched" in violation(schema, "[1]")
        assert problem({"$schema": url}) == violation({"$schema": url}, "1") == ""
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_small_schema_cannot_make_the_rewrite_long():
    base = having(**{f"field_{n}": BOOLEAN for n in range(1000)})
    schema = having(**{f"use_{n}": {"$ref": "#/$defs/base", "required": ["a"]} for n in range(1000)})
    assert "too many subschemas are combined" in problem(schema | {"$defs": {"base": base}})
