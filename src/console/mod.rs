//! The web console. It calls the SQL API as the role that started it, and holds no rules of its own.

mod chart;
mod database;
mod definitions;
mod fields;
mod form;
mod frame;
mod guard;
mod page;
mod picture;
mod preview;
mod record;
mod requests;
mod submissions;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;

use self::database::Database;
use self::definitions::Definitions;
use self::guard::Token;
use self::requests::Site;
use crate::postgres::{Error, Settings};

pub struct Console {
    pub url: String,
    listener: TcpListener,
    routes: Router,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Postgres(#[from] Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot listen on port {0}: {1}\n  Give another --port.")]
    Port(u16, io::Error),
}

impl Console {
    /// Of several databases, any may be down.
    pub async fn open(databases: Vec<Settings>, port: u16) -> Result<Self, OpenError> {
        let databases: Vec<_> = databases.into_iter().map(Database::new).collect();
        if let [only] = &databases[..] {
            only.give_back(only.lend().await?);
        }
        let busy = |error| OpenError::Port(port, error);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(busy)?;
        let token = Token::random()?;
        let url = format!("http://{}/{token}/1/", listener.local_addr()?);
        let definitions = Definitions::load().map_err(io::Error::other)?;
        let file = |kind, text| get(([(header::CONTENT_TYPE, kind)], text));
        let routes = Router::new()
            .route("/{token}/style.css", file("text/css", include_str!("templates/style.css")))
            .route("/{token}/live.js", file("text/javascript", include_str!("templates/live.js")))
            .route("/{token}/{database}/", get(requests::start))
            .route("/{token}/{database}/form", get(requests::open_form).post(requests::submit))
            .route("/{token}/{database}/download", get(requests::download))
            .route("/{token}/{database}/{page}", get(requests::show))
            .fallback((StatusCode::NOT_FOUND, "There is no such page.\n"))
            .with_state(Arc::new(Site { definitions, databases, submissions: Default::default() }))
            .layer(axum::middleware::from_fn_with_state(token, guard::admit));
        Ok(Self { url, listener, routes })
    }

    pub async fn serve(self) -> io::Result<()> {
        axum::serve(self.listener, self.routes).await
    }
}

fn explain(error: &Error) -> String {
    match error.lacks_privilege() {
        true => format!("{error}\nThis role needs a privilege for that. Another can grant it on the Security page."),
        false => error.to_string().replace("\n  ", "\n"),
    }
}
