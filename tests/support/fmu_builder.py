"""Compiles tests/data/lag.c into FMUs."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from zipfile import ZipFile

import fmpy

from tests.conftest import ROOT

HEADER_DIRECTORY = Path(fmpy.__file__).parent / "c-code"
SOURCE = ROOT / "tests/data/lag.c"
PARAMETER = 'causality="parameter" variability="fixed"'
# Name, value reference, FMI 3 type, the variable's attributes, and the type's attributes.
VARIABLES = [
    ("rate", 1, "Float64", PARAMETER, 'start="1" min="0"'),
    ("gain", 2, "Float64", PARAMETER, 'start="1" declaredType="Gain"'),
    ("count", 3, "UInt8", PARAMETER, 'start="0"'),
    ("forcing", 4, "Float64", PARAMETER, 'start="0"'),
    ("max_gain", 5, "Float64", PARAMETER, 'start="INF"'),
    ("first", 6, "Float64", 'causality="output"', ""),
    ("second", 7, "Float64", 'causality="local"', ""),
    ("steps", 8, "Int32", 'causality="local" variability="discrete"', ""),
    ("rate_alias", 1, "Float64", PARAMETER, 'start="1"'),
    ("calculated", 11, "Float64", 'causality="calculatedParameter" variability="tunable"', ""),
    ("limited", 12, "UInt8", PARAMETER, 'start="0" max="7"'),
    ("mode", 13, "Enumeration", PARAMETER, 'start="1" declaredType="Mode"'),
]
ITEMS = "".join(f'<Item name="mode{value}" value="{value}"/>' for value in (1, 2, 4))


@cache
def compile_library(version, is_single_use):
    """Each FMI function that the source does not define is added, and returns OK."""
    header = (HEADER_DIRECTORY / f"fmi{version}Functions.h").read_text()
    names = set(re.findall(r"TYPE\s+(fmi\d\w+);", header)) - set(re.findall(r"\w+", SOURCE.read_text()))
    with tempfile.TemporaryDirectory() as directory:
        defaults, library = Path(directory, "defaults.c"), Path(directory, "library")
        defaults.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(names)))
        options = [f"-DFMI_VERSION={version}", f"-DSINGLE_USE={int(is_single_use)}", f"-I{HEADER_DIRECTORY}"]
        # Like many C++ libraries, it stays loaded after dlclose.
        options += ["-shared", "-fPIC", "-Wl,-z,nodelete"]
        subprocess.run(["gcc", *options, SOURCE, defaults, "-lm", "-o", library], check=True)
        return library.read_bytes()


def format_fmi2_description(interface):
    types = {"Float64": "Real", "UInt8": "Integer", "Int32": "Integer", "Enumeration": "Enumeration"}
    variables = "".join(
        f'<ScalarVariable name="{name}" valueReference="{reference}" {attributes}>'
        f"<{types[type_name]} {type_attributes}/></ScalarVariable>"
        for name, reference, type_name, attributes, type_attributes in VARIABLES
    )
    return f"""<fmiModelDescription fmiVersion="2.0" modelName="lag" guid="1">{interface}
        <TypeDefinitions><SimpleType name="Gain"><Real max="100"/></SimpleType>
        <SimpleType name="Mode"><Enumeration>{ITEMS}</Enumeration></SimpleType></TypeDefinitions>
        <ModelVariables>{variables}</ModelVariables>
        <ModelStructure><Derivatives><Unknown index="6"/><Unknown index="7"/></Derivatives></ModelStructure>
        </fmiModelDescription>"""


def format_fmi3_description(interface):
    variables = "".join(
        f'<{type_name} name="{name}" valueReference="{reference}" {attributes} {type_attributes}/>'
        for name, reference, type_name, attributes, type_attributes in VARIABLES
    )
    return f"""<fmiModelDescription fmiVersion="3.0" modelName="lag" instantiationToken="1">{interface}
        <TypeDefinitions><Float64Type name="Gain" max="100"/>
        <EnumerationType name="Mode">{ITEMS}</EnumerationType></TypeDefinitions>
        <ModelVariables>{variables}
        <UInt64 name="size" valueReference="14" causality="structuralParameter" start="2"/>
        <Float64 name="x" valueReference="9" causality="output"><Dimension valueReference="14"/></Float64>
        <Float64 name="dx" valueReference="10" derivative="9"><Dimension valueReference="14"/></Float64>
        <Float64 name="weights" valueReference="15" {PARAMETER} start="0 0"><Dimension start="2"/></Float64>
        </ModelVariables><ModelStructure><ContinuousStateDerivative valueReference="10"/></ModelStructure>
        </fmiModelDescription>"""


def build_fmu(path, version=2, interface="CoSimulation", capabilities="", experiment='stopTime="1"'):
    """`capabilities` and `experiment` are the XML attributes of the interface and of DefaultExperiment."""
    elements = f'<{interface} modelIdentifier="lag" {capabilities}/><DefaultExperiment {experiment}/>'
    format_description = format_fmi2_description if version == 2 else format_fmi3_description
    platform = fmpy.platform if version == 2 else fmpy.platform_tuple
    library = compile_library(version, "OnlyOncePerProcess" in capabilities)
    with ZipFile(path, "w") as archive:
        archive.writestr("modelDescription.xml", format_description(elements))
        archive.writestr(f"binaries/{platform}/lag{fmpy.sharedLibraryExtension}", library)
