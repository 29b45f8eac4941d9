"""What runs in a schema's sandbox: the check of a schema, and the validation of an answer against it.

Schemas arrive as JSON text, which also names them in the cache.
"""

import json
import time
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

from jsonschema_rs import Draft202012Validator, FancyRegexOptions, ValidationError
from llguidance import LLMatcher

from slackwater.engine.frontend.schema_drafts import NormalizedSchema, SchemaError
from slackwater.engine.frontend.schema_rewrite import RewrittenSchema
from slackwater.engine.frontend.schemas import LIMITS, reason_of, rewritten_rule

NEEDS_REWRITE = b"needs rewrite"
"""The reply for a schema that can be enforced, but not as it was written."""

_MOST_REFERENCE_DEPTH = 1200
"""llguidance follows references by recursion, and a long enough chain of them overflows the stack."""
_LOCATE_CPU_S = 0.5
_PATTERNS = FancyRegexOptions(size_limit=64 << 20)


class SchemaWorker:
    def check(self, schema: bytes) -> str | bytes:
        """Why the schema cannot be enforced. If it can, an empty string or `NEEDS_REWRITE`."""
        try:
            source = NormalizedSchema(json.loads(schema))
            _check_reference_depth(source.whole)
            _validator_of(source)
            rewritten = RewrittenSchema(source)
            _check_grammar(rewritten)
        except SchemaError as error:
            return error.problem
        except RecursionError:
            return "it is nested too deeply"
        return NEEDS_REWRITE if rewritten.needed else ""

    def violation(self, schema: bytes, answer: str) -> str:
        """The first rule that the answer breaks, or an empty string. It quotes no value of the answer."""
        try:
            value = json.loads(answer, parse_float=Decimal, parse_constant=_refuse_constant)
        except (ValueError, ArithmeticError, RecursionError):
            return "it is not JSON"
        try:
            _validator(schema).validate(value)
        except SchemaError as error:
            return error.problem
        except ValidationError as error:
            field = ".".join(map(str, error.instance_path))[-120:]
            return f"at `{field}`, " * bool(field) + f"`{error.kind.name}` fails: {error.message[:300]}"
        except ValueError:
            return "it is nested too deeply, or has half of a surrogate pair"
        return ""


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


@lru_cache(16)
def _validator(schema: bytes) -> Draft202012Validator:
    return _validator_of(NormalizedSchema(json.loads(schema)))


def _validator_of(source: NormalizedSchema) -> Draft202012Validator:
    """Formats are annotations here, as the specification says."""
    try:
        return Draft202012Validator(
            source.whole, offline=True, validate_formats=False, mask="the value", pattern_options=_PATTERNS
        )
    except ValidationError as error:
        value: Any = source.whole
        at: tuple[str | int, ...] = ()
        for key in error.instance_path:
            if isinstance(value, dict):
                value = value.get(str(key))
            elif isinstance(value, list):
                value = value[int(key)]
            at = source.location(value) or (*at, key)
        shown = json.dumps(error.instance, default=str)[:80]
        raise SchemaError(at, f"JSON Schema does not allow {shown} there") from None
    except ValueError as error:
        raise SchemaError((), str(error)[:200]) from None


def _check_reference_depth(schema: dict[str, Any]) -> None:
    deepest = {target: depth for depth, target in sorted(_references(schema))}
    if sum(deepest.values()) > _MOST_REFERENCE_DEPTH:  # No chain passes through one target twice.
        limit = f"{_MOST_REFERENCE_DEPTH:,} levels"
        raise SchemaError((), f"its {len(deepest):,} different `$ref`s could nest past the limit of {limit}")


def _references(schema: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield depth, schema["$ref"]
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _references(each, depth + 1)


def _check_grammar(rewritten: RewrittenSchema) -> None:
    """llguidance does not say where a fault is, so the innermost subschema that has it too is looked for."""
    if not (reason := _grammar_problem(rewritten_rule(rewritten.schema))):
        return
    give_up_at = time.process_time() + _LOCATE_CPU_S
    for at, subschema in rewritten.subschemas:
        if time.process_time() > give_up_at:
            break
        own = _grammar_problem(rewritten_rule(subschema).replace('"$ref": ', '"$comment": '))
        if own.partition(":")[0] == reason.partition(":")[0]:
            raise SchemaError(at, own)
    raise SchemaError((), reason)


def _grammar_problem(rule: str) -> str:
    return reason_of(LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS))
