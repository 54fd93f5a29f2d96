//! A module imports only from lower layers, and names the module that defines what it imports.

use std::fs;
use std::path::Path;

/// The children of each listed module, from the lowest layer to the highest. Those that share a
/// layer do not import each other. What a parent's own file defines lies below all its children.
const LAYERS: [(&str, &[&str]); 3] = [
    (
        "",
        &[
            "base",
            "reduce",
            "memory",
            "call",
            "progress",
            "order",
            "fault",
            "transport",
            "coll p2p status",
            "context",
            "team",
            "group",
        ],
    ),
    ("transport", &["local", "shm ucx", "control", "monitor", "cuda", "team"]),
    ("coll", &["libucc", "select", "agree", "intranode internode", "hier", "cpu", "device"]),
];

/// Each module's path and code, without comments and tests.
fn modules(folder: &Path, parent: &[String]) -> Vec<(Vec<String>, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = match name {
            "lib" | "tests" | "testing" | "fuzz" => continue,
            "mod" => parent.to_vec(),
            _ => [parent, &[name.to_owned()]].concat(),
        };
        if path.is_dir() {
            found.extend(modules(&path, &module));
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| !line.ends_with("tests {"));
            let code = lines.filter(|line| !line.trim_start().starts_with("//"));
            found.push((module, Vec::from_iter(code).join("\n")));
        }
    }
    found
}

/// Why `module` may not import `target`, if it may not.
fn objection(module: &[String], target: &[String]) -> Option<&'static str> {
    let shared = module.iter().zip(target).take_while(|(a, b)| a == b).count();
    let (_, layers) = LAYERS.iter().find(|(parent, _)| *parent == module[..shared].join("::"))?;
    let layer = |name: &String| layers.iter().position(|l| l.split(' ').any(|each| each == name));
    match (module.get(shared).map(layer), target.get(shared).and_then(layer)) {
        (Some(None), _) => Some("the importer is in no layer"),
        (_, None) if shared == 0 => Some("it names no module"),
        (Some(_), None) if shared == target.len() => Some("it hides the children that it uses"),
        (_, None) => None,
        (Some(Some(importer)), Some(imported)) if imported < importer => None,
        _ => Some("that is not a lower layer"),
    }
}

/// Every word of `code`, with the path before `::{` put in front of each one inside the braces.
fn paths(code: &str) -> Vec<String> {
    let (mut found, mut prefixes) = (Vec::new(), vec![String::new()]);
    let is_end = |c: char| !(c.is_alphanumeric() || "_:*".contains(c));
    for piece in code.split_inclusive(is_end) {
        let word = piece.trim_end_matches(is_end);
        let path = format!("{}{word}", prefixes.last().unwrap());
        if piece.ends_with("::{") {
            prefixes.push(path);
        } else if !word.is_empty() {
            found.push(path);
        }
        if piece.ends_with('}') && prefixes.len() > 1 {
            prefixes.pop();
        }
    }
    found
}

fn violations(module: &[String], code: &str) -> Vec<String> {
    let name = module.join("::");
    let mut found = Vec::new();
    for word in paths(code) {
        let mut target = module.to_vec();
        match word.split_once("::") {
            Some(("crate", _)) => target.clear(),
            Some(("self" | "super", _)) => {}
            _ => continue,
        }
        for part in word.split("::") {
            match part {
                "crate" | "self" => {}
                "super" => drop(target.pop()),
                _ => target.push(part.to_owned()),
            }
        }
        let reason = objection(module, &target).or(word.ends_with('*').then_some("it is a glob"));
        found.extend(reason.map(|reason| format!("{name} imports {word}, but {reason}")));
    }
    let reexports = code.lines().filter(|line| line.starts_with("pub") && line.contains(" use "));
    found.extend(reexports.map(|line| format!("{name} hides an item's module with `{line}`")));
    found
}

#[test]
fn every_import_names_its_module_and_points_downwards() {
    let modules = modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    assert!(modules.iter().any(|(module, _)| module == &["transport", "shm", "slots"]));
    let found = Vec::from_iter(modules.iter().flat_map(|(module, code)| violations(module, code)));
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn each_kind_of_bad_import_is_found() {
    let count = |module: &str, code| {
        violations(&Vec::from_iter(module.split("::").map(String::from)), code).len()
    };
    assert_eq!(
        count("p2p::pair", "use crate::transport::shm::ring_buffer::{A, B}; use super::x::Y;"),
        0
    );
    for (module, code) in [
        ("memory::buffer", "use crate::call::Step;"),
        ("memory::buffer", "fn f() { crate::call::check() }"),
        ("memory", "use super::call::Step;"),
        ("p2p::pair", "use crate::coll::select::Algorithm;"),
        ("transport::shm::ring_buffer", "use super::super::ucx::Network;"),
        ("group", "use crate::Error;"),
        ("group", "use crate::{base::error::Error, Group};"),
        ("coll::select", "use super::{hier::Cluster, libucc::{self, OutOfBand}};"),
        ("transport::shm::team", "use crate::transport::{local::Socket, ucx::team::{UcxTeam}};"),
        ("transport::shm::team", "use crate::transport;"),
        ("group", "use crate::base::error::*;"),
        ("group", "pub(crate) use self::builder::Builder;"),
        ("unlisted", "use crate::base::error::Error;"),
    ] {
        assert_eq!(count(module, code), 1, "{code} in {module}");
    }
}
