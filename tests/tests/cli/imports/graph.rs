//! Follows each path in a crate to the file that defines its item.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::Item;

use super::module::{ItemPath, Module, joined};

/// Ends the search through aliases and globs that lead to each other, as `use glob::glob` seems to.
const MAX_HOPS: usize = 8;

/// For the importing file and the defining one, the names that are taken.
pub(super) type Imports = BTreeMap<(PathBuf, PathBuf), BTreeSet<String>>;

#[derive(Default)]
pub(super) struct Crate {
    /// Both are by the module's path from the root.
    modules: BTreeMap<ItemPath, Module>,
    files: BTreeMap<ItemPath, PathBuf>,
}

/// Where a path leads.
enum Target {
    Module(ItemPath),
    Item { module: ItemPath, name: String },
    OtherCrate,
}

/// Whether more segments follow a name. `run::run` is a module and then a function, and both may be in one scope.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Inner,
    Last,
}

impl Crate {
    pub(super) fn read(root: &Path) -> Self {
        let mut this = Self::default();
        this.add(Vec::new(), root, root.parent().unwrap(), &parse(root));
        this
    }

    /// `dir` is where the files of the module's children are.
    fn add(&mut self, path: ItemPath, file: &Path, dir: &Path, items: &[Item]) {
        let module = Module::of(items);
        for child in &module.children {
            let name = child.ident.to_string();
            let child_path = joined(&path, &name);
            let child_dir = dir.join(&name);
            if let Some((_, inline_items)) = &child.content {
                self.add(child_path, file, &child_dir, inline_items);
            } else {
                let beside = child_dir.with_extension("rs");
                let child_file = if beside.exists() { beside } else { child_dir.join("mod.rs") };
                self.add(child_path, &child_file, &child_dir, &parse(&child_file));
            }
        }
        self.files.insert(path.clone(), file.to_owned());
        self.modules.insert(path, module);
    }

    pub(super) fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (importer, module) in &self.modules {
            for mention in &module.mentions {
                if let Target::Item { module: definer, name } = self.resolve(importer, mention, Position::Last, 0) {
                    let files = (self.files[importer].clone(), self.files[&definer].clone());
                    imports.entry(files).or_default().insert(name);
                }
            }
        }
        imports
    }

    /// Where `path` leads when it is written in the module `from`. `end` is the position of its last segment.
    fn resolve(&self, from: &[String], path: &[String], end: Position, hops: usize) -> Target {
        let mut module = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            let position = if index + 1 == path.len() { end } else { Position::Inner };
            match self.look_up(&module, name, position, hops) {
                Some(Target::Module(next)) => module = next,
                Some(target) => return target,
                None if index == 0 => return Target::OtherCrate,
                // The crate compiles, so this is a glob, or an item that a macro defines in that module.
                None => return Target::Item { module, name: name.clone() },
            }
        }
        Target::Module(module)
    }

    /// What `name` means in the module at `path`.
    fn look_up(&self, path: &[String], name: &str, position: Position, hops: usize) -> Option<Target> {
        match name {
            "crate" => return Some(Target::Module(Vec::new())),
            "self" => return Some(Target::Module(path.to_vec())),
            "super" => return Some(Target::Module(path[..path.len() - 1].to_vec())),
            _ if hops > MAX_HOPS => return None,
            _ => {}
        }
        let module = &self.modules[path];
        let child = joined(path, name);
        let has_child = self.modules.contains_key(&child);
        if has_child && position == Position::Inner {
            return Some(Target::Module(child));
        }
        if module.defined.contains(name) {
            return Some(Target::Item { module: path.to_vec(), name: name.to_owned() });
        }
        if let Some(alias) = module.aliases.get(name) {
            return Some(self.resolve(path, alias, position, hops + 1));
        }
        if has_child {
            return Some(Target::Module(child));
        }
        module.globs.iter().find_map(|glob| {
            // A glob that starts with this very name cannot be where the name comes from.
            if glob[0] == name {
                return None;
            }
            match self.resolve(path, glob, Position::Inner, hops + 1) {
                Target::Module(source) => self.look_up(&source, name, position, hops + 1),
                _ => None,
            }
        })
    }
}

fn parse(file: &Path) -> Vec<Item> {
    let source = fs::read_to_string(file).unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()));
    syn::parse_file(&source).unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display())).items
}
