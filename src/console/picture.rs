//! A view's tables and their ways to its root, as the coordinates of an SVG. The root is at the top.

use indexmap::{IndexMap, IndexSet};

use super::record::Record;

const CHARACTER: usize = 8;
const INDENT: usize = 32;
const PITCH: usize = 44;
const BOX_HEIGHT: usize = 28;

pub struct Picture {
    pub width: usize,
    pub height: usize,
    pub tables: Vec<Table>,
}

pub struct Table {
    pub name: String,
    pub x: usize,
    pub y: usize,
    pub width: usize,
    /// The arrow to the table that it leads to. Empty for the root.
    pub path: String,
}

impl Picture {
    /// Of the rows of `entity_sources`. A way is `a.x = b.y and …`, from its table towards the root.
    pub fn of(sources: &[Record]) -> Self {
        let mut children: IndexMap<String, IndexSet<String>> = IndexMap::new();
        let root = sources.iter().find(|it| it.is("way", "the root")).map(|it| it.text("table")).unwrap_or_default();
        for source in sources.iter().filter(|it| !it.is("way", "the root")) {
            let (table, way) = (source.text("table"), source.text("way"));
            let tables = way.split(" and ").flat_map(|link| link.split(" = ")).filter_map(|it| it.rsplit_once('.'));
            let next = tables.map(|(table, _)| table).find(|other| *other != table).unwrap_or(&root);
            children.entry(next.into()).or_default().insert(table);
        }
        let mut picture = Self { width: 0, height: 0, tables: Vec::new() };
        let mut pending = vec![(root, 0, None)];
        while let Some((name, depth, parent_y)) = pending.pop() {
            let (x, y, width) =
                (1 + depth * INDENT, 1 + picture.tables.len() * PITCH, (name.chars().count() + 3) * CHARACTER);
            let path = parent_y.map(|top: usize| {
                format!("M{x} {}h-{}V{}m-4 6l4 -6l4 6", y + BOX_HEIGHT / 2, INDENT / 2, top + BOX_HEIGHT)
            });
            // Taken out, so that tables which lead to each other are drawn once.
            pending.extend(
                children.swap_remove(&name).into_iter().flatten().rev().map(|child| (child, depth + 1, Some(y))),
            );
            (picture.width, picture.height) = (picture.width.max(x + width + 1), y + BOX_HEIGHT + 1);
            picture.tables.push(Table { name, x, y, width, path: path.unwrap_or_default() });
        }
        picture
    }
}
