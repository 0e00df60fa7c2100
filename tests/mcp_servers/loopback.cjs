// server-everything listens on every interface and has no setting for that. This binds it to loopback,
// and prints the port, so that PORT=0 works.
const net = require("node:net");
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, ready) {
  this.once("listening", () => console.log(`bound ${this.address().address} ${this.address().port}`));
  return listen.call(this, Number(port), "127.0.0.1", ready);
};
