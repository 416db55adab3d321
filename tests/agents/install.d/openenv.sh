# OpenEnv's two packages cannot share an environment. A server needs none of their Gradio page or clients.
for package in openenv==0.10.0 openenv-core==0.2.3; do
    folder=.venv-${package/==/-}
    if [ ! -e "$folder/.installed" ]; then
        .venv/bin/python -m venv --without-pip "$folder"
        install=(.venv/bin/python -m pip --python "$folder/bin/python" install --quiet)
        "${install[@]}" fastapi 'fastmcp>=3,<4' requests uvicorn websockets
        "${install[@]}" --no-deps "$package"
        touch "$folder/.installed"
    fi
done
