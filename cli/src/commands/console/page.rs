//! The page's files, which are in the binary.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("/", $name), "text/javascript", include_str!(concat!("page/", $name)))),*]
    };
}

pub fn router() -> Router {
    let others = [
        ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
        ("/style.css", "text/css", include_str!("page/style.css")),
        ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ];
    let scripts = scripts!(
        "actions.js",
        "api.js",
        "browse.js",
        "chart.js",
        "clients.js",
        "dialog.js",
        "dom.js",
        "filter.js",
        "findings.js",
        "follow.js",
        "layout.js",
        "list.js",
        "main.js",
        "notices.js",
        "parts.js",
        "queues.js",
        "rates.js",
        "redrive.js",
        "retained.js",
        "sites.js",
        "stats.js",
        "table.js",
        "trace.js",
        "tree.js",
        "viewer.js"
    );
    others.into_iter().chain(scripts).fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, kind)], text)))
    })
}
