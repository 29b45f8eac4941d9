"""Schemas that are costly to check, compile or follow."""

SLOW_PATTERN = {"type": "string", "pattern": "^" + "a?" * 20_000 + "$"}
"""It compiles at once, and its first mask takes seconds and most of a gigabyte."""


def doubling(levels=30):
    """5 KB, and twice the work to check with each level."""

    def level(number):
        child = {"allOf": [{"$ref": f"#/$defs/{number + 1}"}, {"type": "object"}]}
        return {"type": "object", "properties": {"a": child, "b": child}}

    return {"$ref": "#/$defs/0", "$defs": {str(n): level(n) for n in range(levels)} | {str(levels): {"type": "object"}}}


def wide(count, *, required):
    properties = {f"field_{n}": {"type": ("string", "integer", "boolean")[n % 3]} for n in range(count)}
    names = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}
