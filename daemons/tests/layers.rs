//! A daemon's top-level modules never import each other in a circle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use proc_macro2::{TokenStream, TokenTree};

type Names = BTreeSet<String>;

/// Adds the first name of each path that starts at the crate's root, which is `depth` modules up.
fn note_imports(code: TokenStream, depth: usize, found: &mut Names) {
    let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(it) if it.as_char() == ':');
    let mut words = Vec::<String>::new();
    let mut follows_colon = false;
    for token in code {
        let supers = words.iter().rev().take_while(|word| *word == "super").count();
        let is_at_root =
            follows_colon && (supers == depth || words.last().is_some_and(|word| word == "crate"));
        follows_colon = is_colon(&token);
        match token {
            TokenTree::Ident(name) if is_at_root => {
                found.insert(name.to_string());
                words.clear();
            }
            TokenTree::Ident(name) => words.push(name.to_string()),
            TokenTree::Group(list) if is_at_root => {
                let tokens = Vec::from_iter(list.stream());
                let paths = tokens.split(|it| matches!(it, TokenTree::Punct(it) if it.as_char() == ','));
                found.extend(paths.filter_map(|path| Some(path.first()?.to_string())));
            }
            TokenTree::Group(group) => {
                let is_module = matches!(&words[..], [.., keyword, _] if keyword == "mod");
                note_imports(group.stream(), depth + usize::from(is_module), found);
                words.clear();
            }
            _ if follows_colon => {}
            _ => words.clear(),
        }
    }
}

fn imports(path: &Path, depth: usize, found: &mut Names) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
            imports(&entry, depth + usize::from(!entry.ends_with("mod.rs")), found);
        }
    } else if path.extension().is_some_and(|it| it == "rs") {
        note_imports(fs::read_to_string(path).unwrap().parse().unwrap(), depth, found);
    }
}

/// The modules that are in a circle or depend on one, each with those that it imports.
fn tangle(mut graph: BTreeMap<String, Names>) -> BTreeMap<String, Names> {
    while let Some(bottom) =
        graph.iter().find(|(_, imports)| imports.is_empty()).map(|(name, _)| name.clone())
    {
        graph.remove(&bottom);
        graph.values_mut().for_each(|imports| _ = imports.remove(&bottom));
    }
    graph
}

#[test]
fn no_daemon_has_an_import_cycle() {
    for daemon in ["master", "agent", "proxy", "chassis"] {
        let mut graph = BTreeMap::new();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("daemons").join(daemon).join("src");
        for path in fs::read_dir(source).unwrap().map(|entry| entry.unwrap().path()) {
            let (name, mut found) = (path.file_stem().unwrap().display().to_string(), Names::new());
            if !["lib", "tests", "testing"].contains(&name.as_str()) {
                imports(&path, 1, &mut found);
                found.retain(|other| *other != name && other != "testing");
                graph.insert(name, found);
            }
        }
        assert!(graph.values().any(|imports| !imports.is_empty()));
        // A name that is not a module comes from lib.rs, which imports them all.
        assert_eq!(tangle(graph), BTreeMap::new(), "in the {daemon}");
    }
}

#[test]
fn imports_are_found_however_they_are_written() {
    let code = "use crate::{a::{x, y}, b}; use super::sibling; use super::super::c; pub(crate) fn f() { m!(crate::d::g()) }
        mod tests { use super::super::parent; use super::super::super::e; }";
    let mut found = Names::new();
    note_imports(code.parse().unwrap(), 2, &mut found);
    assert_eq!(Vec::from_iter(found), ["a", "b", "c", "d", "e"]);
}
