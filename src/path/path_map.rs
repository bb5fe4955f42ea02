//! A trie of paths.

use std::ffi::OsStr;
use std::path::Path;

use foldhash::HashMap;

/// A map whose keys are paths. It finds the keys above or beneath a path in time linear in that
/// path's length; looking each ancestor up in a hash map would take quadratic time.
#[derive(Clone, Debug)]
pub(crate) struct PathMap<V> {
    /// The first node is that of the empty path.
    nodes: Vec<Node<V>>,
}

#[cfg(feature = "landlock")]
pub(crate) type PathSet = PathMap<()>;

#[derive(Clone, Debug)]
struct Node<V> {
    children: HashMap<Box<OsStr>, usize>,
    value: Option<V>,
}

impl<V> Node<V> {
    fn new() -> Node<V> {
        Node { children: HashMap::default(), value: None }
    }
}

impl<V> Default for PathMap<V> {
    fn default() -> PathMap<V> {
        PathMap { nodes: vec![Node::new()] }
    }
}

impl<V> PathMap<V> {
    pub(crate) fn get_or_insert_with(&mut self, path: &Path, create: impl FnOnce() -> V) -> &mut V {
        let mut index = 0;
        for name in path {
            index = match self.nodes[index].children.get(name) {
                Some(&child_index) => child_index,
                None => {
                    let child_index = self.nodes.len();
                    self.nodes.push(Node::new());
                    self.nodes[index].children.insert(name.into(), child_index);
                    child_index
                }
            };
        }
        self.nodes[index].value.get_or_insert_with(create)
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn get(&self, path: &Path) -> Option<&V> {
        self.find_node(path)?.value.as_ref()
    }

    /// The value of each key that is `path` or an ancestor of it, from the root down, with the
    /// remainder of `path` after that key.
    pub(crate) fn list_ancestors<'p>(
        &self,
        path: &'p Path,
    ) -> impl Iterator<Item = (&V, &'p Path)> {
        let (mut node, mut names) = (&self.nodes[0], path.iter());
        std::iter::from_fn(move || {
            loop {
                node = &self.nodes[*node.children.get(names.next()?)?];
                if let Some(value) = &node.value {
                    return Some((value, names.as_path()));
                }
            }
        })
        .fuse()
    }

    /// Whether a key is `path` or an ancestor of it.
    #[cfg(feature = "landlock")]
    pub(crate) fn has_ancestor_of(&self, path: &Path) -> bool {
        self.list_ancestors(path).next().is_some()
    }

    /// Whether a key is `path` or a descendant of it.
    pub(crate) fn has_descendant_of(&self, path: &Path) -> bool {
        self.find_node(path).is_some_and(|node| node.value.is_some() || !node.children.is_empty())
    }

    fn find_node(&self, path: &Path) -> Option<&Node<V>> {
        let get_child = |node: &Node<V>, name| Some(&self.nodes[*node.children.get(name)?]);
        path.iter().try_fold(&self.nodes[0], get_child)
    }
}

#[cfg(feature = "landlock")]
impl PathSet {
    pub(crate) fn insert(&mut self, path: &Path) {
        self.get_or_insert_with(path, || ());
    }
}

#[cfg(feature = "landlock")]
impl<P: AsRef<Path>> FromIterator<P> for PathSet {
    fn from_iter<I: IntoIterator<Item = P>>(paths: I) -> PathSet {
        let mut set = PathSet::default();
        paths.into_iter().for_each(|path| set.insert(path.as_ref()));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queries_agree_with_a_linear_search() {
        let paths = ["/", "/a", "/a/b", "/a/b/c", "/a/bc", "/a//./b/", "/a/..", "/b", "a", "a/b"];
        let paths = paths.map(Path::new);
        for subset in 0..1_u32 << paths.len() {
            let indexes = (0..paths.len()).filter(|index| subset >> index & 1 == 1);
            let mut keys = Vec::from_iter(indexes.map(|index| paths[index]));
            keys.sort();
            keys.dedup();
            let mut map = PathMap::default();
            keys.iter().for_each(|&key| _ = map.get_or_insert_with(key, || key));
            for path in paths {
                let expected =
                    keys.iter().filter_map(|key| Some((key, path.strip_prefix(key).ok()?)));
                assert!(map.list_ancestors(path).eq(expected), "{path:?} in {keys:?}");
                let has_descendant = keys.iter().any(|key| key.starts_with(path));
                assert_eq!(map.has_descendant_of(path), has_descendant, "{path:?} in {keys:?}");
            }
        }
    }
}
