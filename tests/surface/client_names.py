"""The public names of the client libraries and the engines' adapters, one a line."""

import ast
import dataclasses
import inspect
import re

from daemon import ROOT

import kvloft

PACKAGE = ROOT / "client/python/kvloft"
PROTOCOLS = ("__enter__", "__getitem__", "__iter__", "__len__", "__setitem__")
MADE_BY_CALLERS = ("DevicePointer", "Group", "Layout", "Piece", "PrefillCost", "SharedMemory")
ASSIGNED = re.compile(r"\bself\.([a-z]\w*)(?=(?:[,:] [^(\n]+)? = )")
PUBLIC_IN_ID_HEADER = {"Key", "LeaseId"} | {
    f"Id::{name}" for name in ("bytes", "view", "FromBytes", "Hex", "operator==", "AbslHashValue")
}
ADAPTER_CLASSES = {
    "sglang setting": ("sglang/_settings.py", "Settings"),
    "vllm hint": ("vllm/_hints.py", "Hints"),
    "vllm setting": ("vllm/_settings.py", "Settings"),
}


def parameters(name, function):
    """With its place, where a caller may rely on that."""
    given = inspect.signature(function).parameters.values()
    for place, each in enumerate((each for each in given if each.name != "self"), 1):
        yield f"{name}({each.name}=)"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({place}: {each.name})"
        if each.default is not each.empty:
            yield f"{name}({each.name} is optional)"


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("kvloft")]
    for base in kind.__mro__[1:]:
        if base.__name__ in kvloft.__all__ or base is ValueError:
            yield f"{name} is a {base.__name__}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    if name in MADE_BY_CALLERS:
        yield from parameters(name, kind)
    for base in own:
        yield from (f"{name}.{each}" for each in ASSIGNED.findall(inspect.getsource(base)))
        for member, value in vars(base).items():
            if member in PROTOCOLS or not member.startswith("_"):
                yield f"{name}.{member}"
                if inspect.isfunction(value) and member not in PROTOCOLS:
                    yield from parameters(f"{name}.{member}", value)


def python():
    yield from (name for name in vars(kvloft) if name == "__version__")
    for name in kvloft.__all__:
        yield name
        value = getattr(kvloft, name)
        yield from (members if inspect.isclass(value) else parameters)(name, value)


def adapter_fields(kind):
    """Read from the source, which cannot be imported without its engine."""
    path, name = ADAPTER_CLASSES[kind]
    body = ast.parse((PACKAGE / path).read_text()).body
    (found,) = (node for node in body if isinstance(node, ast.ClassDef) and node.name == name)
    return [node.target.id for node in found.body if isinstance(node, ast.AnnAssign)]


def adapters():
    for engine in ("sglang", "vllm"):
        exported = re.search(r"__all__ = (.*)", (PACKAGE / engine / "__init__.py").read_text())[1]
        yield from (f"kvloft.{engine}.{name}" for name in ast.literal_eval(exported))
    for kind in ADAPTER_CLASSES:
        yield from (f"{kind} {name}" for name in adapter_fields(kind))


def declarations(header):
    """Relies on clang-format: a declaration begins a line, at the indent of its scope."""
    scopes, hidden = [], False
    text = re.sub(r"namespace (internal|kvloft) \{\n(class|struct) [^{]*?\}.*", "", header)
    for line in re.sub(r" *//.*|\[\[\w+\]\] ", "", text).splitlines():
        code = line.strip()
        if code == "};":
            scopes.pop()
            hidden = False
        elif code in ("public:", "private:"):
            hidden = code == "private:"
        elif hidden or not line.startswith("  " * len(scopes) + code[:1]):
            continue
        elif opened := re.match(r"(?:class|struct) (\w+).*\{$", code):
            scopes.append(opened[1])
            yield "::".join(scopes)
        elif not code.startswith(("#", "namespace", "}")) and (
            declared := re.search(r"(operator\W+?|~?\w+)(?:\(| =|\{|;)", re.sub(r"<.*?>", "", code))
        ):
            yield "::".join([*scopes, declared[1]])


def cpp():
    headers = [*(ROOT / "client/cpp").glob("*.h"), ROOT / "common/credential_paths.h"]
    for header in headers:
        yield from declarations(header.read_text())
    yield from PUBLIC_IN_ID_HEADER.intersection(declarations((ROOT / "common/id.h").read_text()))
