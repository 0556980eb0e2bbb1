//! Rules for the repository itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::bytes::Regex;

/// Each module of the library, and what it may import besides itself and `base`. The first match counts.
const LAYERS: &[(&str, &[&str])] = &[
    ("base", &[]),
    ("protocol", &[]),
    ("catalog", &["protocol"]),
    ("host", &["catalog", "protocol"]),
    ("state", &["catalog", "protocol"]),
    ("handlers", &["host", "state", "catalog", "protocol"]),
    ("agent", &["handlers", "host", "state", "catalog", "protocol"]),
    ("controller", &["protocol"]),
    ("client", &["catalog", "protocol"]),
    ("cli/demo", &["agent", "controller", "client", "catalog", "protocol"]),
    ("cli", &["client", "catalog", "protocol"]),
];

/// The handler families that hold `allocation.*` tasks, which draw on the others.
const ALLOCATION_FAMILIES: &[&str] = &["users"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_under(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files =
        entries.flat_map(|path| if path.is_dir() { files_under(&path, extension) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

/// The first group of each match.
fn find_all(pattern: &str, text: &str) -> Vec<String> {
    let pattern = Regex::new(&format!("(?-u){pattern}")).unwrap();
    pattern.captures_iter(text.as_bytes()).map(|found| String::from_utf8_lossy(&found[1]).into()).collect()
}

/// Every path that starts at `crate` or `super` in a module's source, made absolute, with braces expanded.
fn paths_named(module: &[String], source: &str) -> Vec<Vec<String>> {
    let (mut module, mut paths) = (module.to_vec(), Vec::new());
    for (index, part) in source.split("\nmod tests {").enumerate() {
        module.extend((index > 0).then(|| "tests".into()));
        let tokens = find_all(r"(//[^\n]*|\w+|::|[{},;(])", part);
        let mut tokens =
            tokens.iter().map(String::as_str).filter(|token| !token.starts_with("//")).peekable();
        while let Some(&token) = tokens.peek() {
            match token {
                "crate" | "super" => read_tree(&mut tokens, module.clone(), &mut paths),
                _ => drop(tokens.next()),
            }
        }
    }
    paths
}

fn read_tree<'a>(
    tokens: &mut std::iter::Peekable<impl Iterator<Item = &'a str>>,
    mut path: Vec<String>,
    paths: &mut Vec<Vec<String>>,
) {
    loop {
        match tokens.next() {
            Some("crate") => path.clear(),
            Some("super") => drop(path.pop()),
            Some("{") => {
                while tokens.next_if_eq(&"}").is_none() && tokens.peek().is_some() {
                    read_tree(tokens, path.clone(), paths);
                    while tokens.next_if(|token| !matches!(*token, "," | "}")).is_some() {}
                    tokens.next_if_eq(&",");
                }
                return;
            }
            Some(name) => path.push(name.into()),
            None => return,
        }
        if tokens.next_if_eq(&"::").is_none() {
            return paths.push(path);
        }
    }
}

/// Each module under a folder of `src`, with a path that it names.
fn imports(folder: &str) -> Vec<(Vec<String>, Vec<String>)> {
    let (src, mut imports) = (root().join("src"), Vec::new());
    for file in files_under(&src.join(folder), "rs") {
        let relative = file.strip_prefix(&src).unwrap().with_extension("");
        let module: Vec<_> =
            relative.iter().map(|it| it.to_str().unwrap().to_owned()).filter(|it| it != "mod").collect();
        let paths = paths_named(&module, &fs::read_to_string(&file).unwrap());
        imports.extend(paths.into_iter().map(|path| (module.clone(), path)));
    }
    imports
}

#[track_caller]
fn assert_none(faults: impl IntoIterator<Item = String>) {
    let faults: Vec<_> = faults.into_iter().collect();
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn imports_are_read_in_every_form() {
    let source = "use crate::{host::{exec as run, mounts}, state}; // crate::no\nfn f() { super::super::cli::go() }\n\
                  mod tests { use super::super::node::Pulse; }";
    let paths = paths_named(&["handlers".into(), "trust".into()], source);
    let paths: Vec<_> = paths.iter().map(|path| path.join("::")).collect();
    assert_eq!(paths, ["host::exec", "host::mounts", "state", "cli::go", "handlers::node::Pulse"]);
}

#[test]
fn imports_point_one_way() {
    let is_layer = |name: &String| LAYERS.iter().any(|(layer, _)| layer == name);
    let mut faults = Vec::new();
    for (module, path) in imports("") {
        let layer = LAYERS.iter().find(|(layer, _)| Path::new(&module.join("/")).starts_with(layer));
        let (_, beneath) = layer.unwrap_or_else(|| panic!("{} has no place in LAYERS", module[0]));
        let allowed = |target: &str| target == "base" || target == module[0] || beneath.contains(&target);
        if path.first().is_some_and(|target| is_layer(target) && !allowed(target)) {
            faults.push(format!("{} uses {}", module.join("::"), path.join("::")));
        }
    }
    assert_none(faults);
}

#[test]
fn only_allocation_handlers_use_a_sibling_family() {
    let family = |path: &[String]| {
        let [top, name, ..] = path else { return None };
        let place = root().join("src/handlers").join(name);
        let exists = place.is_dir() || place.with_extension("rs").is_file();
        (top == "handlers" && exists && !["context", "census"].contains(&name.as_str())).then(|| name.clone())
    };
    assert_none(imports("handlers").into_iter().filter_map(|(module, path)| {
        let (user, used) = (family(&module)?, family(&path)?);
        let allowed = user == used || ALLOCATION_FAMILIES.contains(&user.as_str());
        (!allowed).then(|| format!("{} uses {}", module.join("::"), path.join("::")))
    }));
}

#[test]
fn the_task_reference_is_current() {
    let generated =
        Command::new(env!("CARGO_BIN_EXE_gpuaas")).args(["catalog", "--markdown"]).output().unwrap();
    assert!(generated.status.success());
    let committed = fs::read(root().join("docs/tasks.md")).ok();
    assert!(committed == Some(generated.stdout), "docs/tasks.md is stale; run `cargo xtask codegen`");
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let paths = files_under(&root().join("docs"), "md").into_iter().chain([root().join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// As GitHub derives them from the headings.
fn anchors(page: &str) -> Vec<String> {
    let anchor = |heading: String| {
        heading
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    find_all(r"(?m)^#+ (.+)$", page).into_iter().map(anchor).collect()
}

#[test]
fn relative_links_resolve() {
    let mut faults = Vec::new();
    for (path, page) in pages() {
        for link in find_all(r"\]\(([^):\s]+)\)", &page) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = || anchors(&fs::read_to_string(&target).unwrap()).iter().any(|it| it == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                faults.push(format!("{} links to {link}", path.display()));
            }
        }
    }
    assert_none(faults);
}

#[test]
fn source_paths_in_the_docs_exist() {
    assert_none(pages().flat_map(|(path, page)| {
        let named = find_all(r"(?m)(?:^|[\s`(\[])(src/[\w/.-]*[\w/])", &page).into_iter();
        named.filter(|it| !root().join(it).exists()).map(move |it| format!("{} names {it}", path.display()))
    }));
}
