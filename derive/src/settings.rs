//! What `#[tree(..)]` says of a field.

use syn::{Expr, Field, LitStr, Member, Result, ext::IdentExt};

#[derive(Default)]
pub(crate) struct Settings {
    /// Its part of a path.
    pub name: String,
    /// Its value in a tree that is taken from a file.
    pub default: Option<Expr>,
}

impl Settings {
    pub fn of(field: &Field, member: &Member) -> Result<Self> {
        let name = match member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(index) => index.index.to_string(),
        };
        let mut settings = Settings { name, default: None };
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("tree")) {
            attribute.parse_nested_meta(|meta| {
                match meta.path.get_ident() {
                    Some(key) if key == "name" => settings.name = meta.value()?.parse::<LitStr>()?.value(),
                    Some(key) if key == "default" => settings.default = Some(meta.value()?.parse()?),
                    _ => return Err(meta.error("expected `name = \"..\"` or `default = ..`")),
                }
                Ok(())
            })?;
        }
        Ok(settings)
    }
}
