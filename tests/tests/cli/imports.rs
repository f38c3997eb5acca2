//! No two files of a crate import each other, so a reader can always start with one of them.

mod graph;
mod module;

use std::{
    fs,
    path::{Path, PathBuf},
};

use gpudra_tests::repository;
use tempfile::TempDir;

use self::graph::Crate;

/// The files that start a crate: Cargo's usual ones, and the hook's program, which a build script compiles.
fn crate_roots(package: &Path) -> Vec<PathBuf> {
    let mut roots = Vec::from(["src/lib.rs", "src/main.rs", "src/program/mod.rs"].map(|file| package.join(file)));
    if let Ok(binaries) = fs::read_dir(package.join("src/bin")) {
        for binary in binaries {
            let path = binary.unwrap().path();
            roots.push(if path.is_dir() { path.join("main.rs") } else { path });
        }
    }
    roots.retain(|root| root.exists());
    roots
}

/// One line for each pair, with the names that each file takes from the other.
fn pairs_in(root: &Path, shown_from: &Path) -> Vec<String> {
    let imports = Crate::read(root).imports();
    let mut lines = Vec::new();
    for ((first, second), first_takes) in &imports {
        if first < second
            && let Some(second_takes) = imports.get(&(second.clone(), first.clone()))
        {
            let first = first.strip_prefix(shown_from).unwrap().display();
            let second = second.strip_prefix(shown_from).unwrap().display();
            lines.push(format!("{first} takes {first_takes:?}, and {second} takes {second_takes:?}"));
        }
    }
    lines
}

#[test]
fn no_two_files_import_each_other() {
    let repository = repository();
    let mut packages = Vec::from(["bench", "e2e", "proto", "tests"].map(|name| repository.join(name)));
    for entry in fs::read_dir(repository.join("crates")).unwrap() {
        packages.push(entry.unwrap().path());
    }
    let mut pairs = Vec::new();
    for package in packages {
        let roots = crate_roots(&package);
        assert!(!roots.is_empty(), "found no crate in {}", package.display());
        for root in roots {
            pairs.extend(pairs_in(&root, &repository));
        }
    }
    pairs.sort();
    assert!(pairs.is_empty(), "move what these pairs share to a third file:\n{}", pairs.join("\n"));
}

fn count_pairs(lib: &str, a: &str, b: &str) -> usize {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("lib.rs"), format!("mod a; mod b; {lib}")).unwrap();
    fs::write(dir.path().join("a.rs"), format!("pub struct A; {a}")).unwrap();
    fs::write(dir.path().join("b.rs"), format!("pub struct B; {b}")).unwrap();
    pairs_in(&dir.path().join("lib.rs"), dir.path()).len()
}

#[test]
fn an_import_is_found_however_it_is_written() {
    let a = "use crate::b::B;";
    for (case, lib, b) in [
        ("a use", "", "use crate::a::A;"),
        ("a renamed use in a group", "", "use super::{a::{A as Other}};"),
        ("a glob", "", "use crate::a::*;"),
        ("a path in a body", "", "fn f() { crate::a::A::new(); }"),
        ("a path from an imported module", "", "use crate::a; fn f(_: a::A) {}"),
        ("a path in a macro", "", "fn f() { println!(\"{}\", crate::a::A); }"),
        ("an inline module", "", "mod inner { use super::super::a::A; }"),
        ("a re-export", "pub use self::a::A;", "use crate::A;"),
        ("a re-export by a glob", "pub use a::*;", "use crate::A;"),
        ("an item that a macro may define", "", "use crate::a::Generated;"),
    ] {
        assert_eq!(count_pairs(lib, a, b), 1, "{case}");
    }
    assert_eq!(count_pairs("struct Root(a::A);", "use super::Root;", ""), 1, "a parent and its child");
}

#[test]
fn tests_and_re_exports_are_no_imports() {
    let a = "use crate::b::B;";
    for (case, lib, b) in [
        ("one way only", "", ""),
        ("a test module", "", "#[cfg(test)] mod tests { use crate::a::A; }"),
        ("a method for tests", "", "impl B { #[cfg(test)] fn f(_: crate::a::A) {} }"),
        ("a parent that only re-exports", "pub use b::B; pub struct Root;", "use crate::Root;"),
        ("a variable named like a module", "pub struct Root; fn f(b: u8) -> u8 { b }", "use crate::Root;"),
    ] {
        assert_eq!(count_pairs(lib, a, b), 0, "{case}");
    }
}
